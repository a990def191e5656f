"""What a model recalls of a manual, and whether open text suffers:
python benchmarks/recall.py DATA MANUAL MODEL

MANUAL holds manual.txt and questions.json. That is a list of facts, each with a sentence's `prefix` and
`rest`, a reworded prefix `para`, a question `q`, and the `key` that a right answer holds. See docs/corpus.md.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from workloads import prompts

import ngm_onnx
from ngm_onnx.measure.statistics import over_items

CONFLICTS, OPEN_TOKENS, RECITED = 12, 96, 12
RESTATED = ("Note: {}\nAs I said: {}", "Update: {}\n{}", "{} {}")


def recall(generator: ngm_onnx.Generator, facts: list[dict], pasted: str = "") -> dict[str, str]:
    def right(asked: list[tuple[str, str]], raw: bool, tokens: int) -> str:
        answers = generator.generate_batch(
            [pasted + text for text, _ in asked], raw=raw, max_new_tokens=tokens
        )
        found = [key.lower() in answer.text.lower() for (_, key), answer in zip(asked, answers, strict=True)]
        return f"{sum(found)} of {len(found)}"

    questions = right([(fact["q"], fact["key"]) for fact in facts], raw=False, tokens=32)
    if pasted:
        return {"questions": questions}
    conflicts = []
    for fact in [fact for fact in facts if re.search(r"\d", fact["key"])][:CONFLICTS]:
        other = re.sub(r"\d", lambda digit: str(int(digit[0]) * 2 % 9 + 1), fact["key"])
        conflicts.append((fact["prefix"] + fact["rest"].replace(fact["key"], other), fact["prefix"], other))
    return {
        "verbatim": right([(fact["prefix"], fact["key"]) for fact in facts], raw=True, tokens=12),
        "reworded": right([(fact["para"], fact["key"]) for fact in facts], raw=True, tokens=12),
        "questions": questions,
    } | {
        f"the prompt wins in {form!r}": right(
            [(form.format(*said), key) for *said, key in conflicts], raw=True, tokens=12
        )
        for form in RESTATED
    }


def open_text(generator: ngm_onnx.Generator, asked: list[str], index: ngm_onnx.Index) -> np.ndarray:
    """For each answer, the share of its 4-grams that repeat, and whether the corpus holds a stretch of it."""
    rows = []
    for answer in generator.generate_batch(asked, max_new_tokens=OPEN_TOKENS):
        ids = answer.token_ids
        grams = [tuple(ids[at : at + 4]) for at in range(max(len(ids) - 3, 1))]
        recites = any(index.count(ids[at : at + RECITED]) for at in range(len(ids) - RECITED + 1))
        rows.append((1 - len(set(grams)) / len(grams), recites))
    return np.array(rows).T


def main(data: Path, manual: Path, model: Path, scratch: Path) -> None:
    text, facts = manual / "manual.txt", json.loads((manual / "questions.json").read_text(encoding="utf-8"))
    base = ngm_onnx.Generator(model)
    print("base", recall(base, facts))
    asked = [text for half in (0, 1) for kind in ("writing", "code") for text in prompts(data, half)[kind]]
    for corpus in (text, data / "gsm8k-train.jsonl"):
        index = ngm_onnx.build_index(corpus, model, scratch / corpus.stem)
        done = ngm_onnx.transform(model, scratch / "model", corpus=index.path, ngm=False, force=True)
        generator = ngm_onnx.Generator(done.model)
        if corpus == text:
            print("with the corpus", recall(generator, facts))
        (loops, recites), (base_loops, base_recites) = (open_text(g, asked, index) for g in (generator, base))
        print(
            f"{corpus.name}: repeated 4-grams {loops.mean():.1%} (base {base_loops.mean():.1%}),"
            f" {over_items(loops, base_loops).as_points()};"
            f" {recites.sum():.0f} of {len(asked)} answers recite (base {base_recites.sum():.0f})",
            flush=True,
        )
    print("pasted in the prompt", recall(base, facts, text.read_text(encoding="utf-8") + "\n\n"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(*map(Path, [*sys.argv[1:], folder]))
