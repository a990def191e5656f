"""What a corpus and terms do for a speech model: python benchmarks/speech.py DATA WORK MODEL

Each row is one memory, with default weights, on one set of synthetic speech. See docs/speech.md.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from hearing import Hearing
from voices import NEW_VOICE, Speech, prepare

import ngm_onnx
from ngm_onnx.generation.reading import Task
from ngm_onnx.measure.clips import Words, read_manifest
from ngm_onnx.measure.statistics import over_counts, over_items
from ngm_onnx.runtime.encoder import STATES
from ngm_onnx.text.terms import read_terms

PARTS = ("corpus", "terms", "both", "prompt", "beams", "time")
HEARD_WITH = {"clinical": ("clinical", "news", "silence"), "earnings": ("earnings",)}
PROMPT_TOKENS = 223
"""All that Whisper takes."""
LOOP = 4
"""A transcript loops if it has the same three words so many times."""


def loops(words: Words, texts: list[str]) -> int:
    triples = ([*zip(w, w[1:], w[2:], strict=False)] for w in map(words.of, texts))
    return sum(any(some.count(triple) >= LOOP for triple in some) for some in triples)


def change(after: np.ndarray, before: np.ndarray, totals: np.ndarray) -> str:
    """Both rates, and the change as a share of the base's."""
    found, rate = over_counts(after, before, totals), before.sum() / totals.sum()
    interval = f"{found.mean / rate:+.1%} [{found.low / rate:+.1%}, {found.high / rate:+.1%}]"
    return f"{rate:.1%} -> {after.sum() / totals.sum():.1%}, {interval}"


def report(label: str, words: Words, speech: Speech, terms: Path, heard: list[str], base: list[str]) -> None:
    rows = [json.loads(line) for line in speech.manifest.read_text(encoding="utf-8").splitlines()][
        : len(heard)
    ]
    said, is_new = [row["text"] for row in rows], np.array([row.get("voice") == NEW_VOICE for row in rows])
    sides = heard, base[: len(heard)], [""] * len(said)
    errors = np.array([words.errors(said, texts) for texts in sides])
    missed = np.array([words.terms_missed(read_terms(terms), said, texts) for texts in sides])
    cells = [label, len(said), f"{loops(words, sides[1])} -> {loops(words, heard)}"]
    if errors[2].any():
        cells += [change(*errors), change(*errors[:, is_new]), f"of {missed[2].sum():.0f}: {change(*missed)}"]
    else:
        cells.append(f"words heard: {errors[1].sum():.0f} -> {errors[0].sum():.0f}")
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def prompted(hearing: Hearing, speech: Speech, count: int) -> list[str]:
    """With as many of the list's first terms, its commonest, as the prompt holds."""
    tokenizer, terms = hearing.base.chat.tokenizer, speech.terms.read_text(encoding="utf-8").split()
    ids = tokenizer.encode(" " + ", ".join(terms), add_special_tokens=False).ids[:PROMPT_TOKENS]
    lead, tasks = [tokenizer.token_to_id("<|startofprev|>"), *ids], hearing.tasks(speech)
    print(f"The prompt holds {tokenizer.decode(ids).count(',')} terms.")
    return [
        hearing.base.generate(Task(t.encoded, lead + t.ids)).text
        for t, _ in zip(tasks, range(count), strict=False)
    ]


def with_beams(hearing: Hearing, folder: Path, speech: Speech, count: int) -> list[str]:
    import torch
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers.modeling_outputs import BaseModelOutput

    model, texts = ORTModelForSpeechSeq2Seq.from_pretrained(folder), []
    for task, _ in zip(hearing.tasks(speech), range(count), strict=False):
        states = BaseModelOutput(torch.tensor(task.encoded[STATES], dtype=torch.float32))
        ids = model.generate(encoder_outputs=states, language="en", num_beams=4, max_new_tokens=224)
        texts.append(hearing.base.chat.tokenizer.decode(ids[0].tolist()))
    return texts


def time_taken(model: Path, folder: Path, speech: Speech, count: int) -> str:
    """From the file to the text, in turns, on clips for which both sides write as many tokens."""
    seconds = []
    for load, clips in enumerate(np.array_split(np.array(read_manifest(speech.manifest)[:count]), 4)):
        sides = [ngm_onnx.Generator(path) for path in (model, folder)[:: (-1) ** load]][:: (-1) ** load]
        for at, (audio, _) in enumerate([clips[0], *clips]):
            taken, lengths = [0.0, 0.0], set()
            for side in (0, 1)[:: (-1) ** at]:
                time.sleep(0.05)  # for the other side's threads to stop spinning
                start = time.perf_counter()
                lengths.add(len(sides[side].generate(audio, language="en").token_ids))
                taken[side] = time.perf_counter() - start
            seconds += [taken] * (at > 0 and len(lengths) == 1)
    base, ours = np.log(seconds).T
    return f"{over_items(ours, base).as_percent()} of {np.exp(base.mean()):.2f} s, on {len(base)} clips"


def main(args: argparse.Namespace, folder: Path) -> None:
    sets, hearing, words = prepare(args.data, args.work), Hearing(args.model), Words(args.model, "en")
    clinical = sets["clinical"]

    def transform(speech: Speech, part: str) -> Path:
        given = {"corpus": speech.corpus, "terms": speech.terms}
        chosen = given if part == "both" else {part: given[part]}
        return ngm_onnx.transform(args.model, folder, ngm=False, force=True, **chosen).folder

    print("| Memory, speech | Clips | Loops | Word errors | In the new voice | Terms missed |")
    for part in (part for part in ("corpus", "terms", "both") if part in args.parts):
        for domain, names in (HEARD_WITH if part != "both" else {"clinical": ["clinical"]}).items():
            generator = ngm_onnx.Generator(transform(sets[domain], part))
            for name in names:
                heard, base = hearing.transcripts(sets[name], generator), hearing.base_transcripts(sets[name])
                report(f"{domain} {part}, {name}", words, sets[name], sets[domain].terms, heard, base)
    if "prompt" in args.parts:
        heard = prompted(hearing, clinical, args.clips)
        report(
            "terms in the prompt", words, clinical, clinical.terms, heard, hearing.base_transcripts(clinical)
        )
    if "beams" in args.parts:
        base = with_beams(hearing, args.model, clinical, args.clips)
        for part in ("corpus", "terms"):
            heard = with_beams(hearing, transform(clinical, part), clinical, args.clips)
            report(f"4 beams, {part}", words, clinical, clinical.terms, heard, base)
    for part in ("corpus", "terms") * ("time" in args.parts):
        print(
            f"Time with {part}: {time_taken(args.model, transform(clinical, part), clinical, args.clips)}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "work", "model"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--clips", type=int, default=400, help="for the prompt, the beams and the time")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch) / "model")
