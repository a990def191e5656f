"""Fit the default weights for speech and for terms: python benchmarks/fit_speech.py DATA WORK MODEL...

Each model hears clinical notes, earnings calls and general sentences, in two synthetic voices. It has the
corpus or the terms of the same domain, a small part of that corpus, or those of another domain. The judged
sentences and the third voice are never heard. It writes the weights into the package. See docs/speech.md.
"""

import json
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from fit_scorer import untrained, write_weights
from hearing import Hearing
from scipy.special import log_softmax
from voices import Speech, prepare

from ngm_onnx import CorpusPass
from ngm_onnx.corpus.pruning import choose_passages, stretches
from ngm_onnx.corpus.retokenize import temporary_index
from ngm_onnx.generation.reading import Task
from ngm_onnx.measure.clips import Words, read_manifest
from ngm_onnx.measure.tune import fitting
from ngm_onnx.measure.tune.evidence import Evidence, Observer
from ngm_onnx.measure.tune.speech import right_ids
from ngm_onnx.passes.settings import Network
from ngm_onnx.passes.terms import weights as term_weights
from ngm_onnx.pipeline.corpus import open_corpus
from ngm_onnx.pipeline.spoken import as_spoken
from ngm_onnx.text.terms import read_terms
from ngm_onnx.text.tokens import load_tokenizer

CLINICAL, EARNINGS, GENERAL = "clinical-fit", "earnings-fit", "general-fit"
MEETINGS = {
    (CLINICAL, None): {CLINICAL: 1, EARNINGS: 3, GENERAL: 1},
    (EARNINGS, None): {EARNINGS: 1, CLINICAL: 4, GENERAL: 1},
    (CLINICAL, 3000): {CLINICAL: 3, GENERAL: 3},
    (EARNINGS, 20_000): {EARNINGS: 3, GENERAL: 3},
}
"""For each corpus and size: the speech that is heard with it, one clip in so many."""
HIDDEN_UNITS, STEPS, RATE, DECAY = 32, 3500, 6e-3, 0.5
TERM_COST, LIKELIEST = 5, 64
"""A listed term counts as so many other words. Only so many tokens of each position are looked at."""


def spoken(hearing: Hearing, speech: Speech, every: int = 1) -> Iterator[tuple[Task, np.ndarray]]:
    words = Words(hearing.model, "en")
    clips = zip(
        hearing.tasks(speech), hearing.base_transcripts(speech), read_manifest(speech.manifest), strict=True
    )
    for at, (task, heard, clip) in enumerate(clips):
        if at % every == 0:
            yield task, right_ids(hearing.base, words, task, heard, clip.text)


def corpus_evidence(hearing: Hearing, sets: dict[str, Speech]) -> dict[tuple, list[Evidence]]:
    seen = {}
    for (domain, size), heard in MEETINGS.items():
        with ExitStack() as temporary:
            whole = open_corpus([sets[domain].corpus], hearing.model, None, temporary)
            index = temporary.enter_context(as_spoken(whole))
            if size:
                part = stretches(index, choose_passages(index, size))
                index = temporary.enter_context(temporary_index(part, hearing.model))
            observer = Observer(hearing.model, None, CorpusPass(index, untrained(Network.SPEECH)))
            for name, every in heard.items():
                clips = spoken(hearing, sets[name], every)
                seen[domain, size, name] = [observer.observe(ids, t.encoded, len(t.ids)) for t, ids in clips]
    return seen


def likeliest(hearing: Hearing, speech: Speech) -> list[tuple[list[int], np.ndarray, np.ndarray]]:
    """For each clip: the right ids; and for each of those, itself and its rivals, and their log p."""
    rows = []
    for task, ids in spoken(hearing, speech):
        logits = hearing.base.runner.start(len(ids), encoded=task.encoded).step(ids[None, :-1])
        log_p, right = log_softmax(logits[0, len(task.ids) - 1 :], axis=1), ids[len(task.ids) :, None]
        others = np.where(np.arange(log_p.shape[1]) == right, -np.inf, log_p)
        tokens = np.hstack([right, np.argpartition(-others, LIKELIEST, axis=1)[:, :LIKELIEST]])
        rows.append((right[:, 0].tolist(), tokens, np.take_along_axis(log_p, tokens, 1)))
    return rows


def fit_terms(model: Path, sets: dict[str, Speech], heard: list[tuple]) -> None:
    """Each token is taken with the longest prefix that it follows."""
    features, places, log_p, costs = [], [], [], []
    tokenizer = load_tokenizer(model)
    for domain in (CLINICAL, EARNINGS):
        terms = {*read_terms(sets[domain].terms)}
        steps = term_weights.steps_of(sorted(terms), model)
        prefixes = {prefix for prefix, _ in steps}
        for ids, tokens, logs in heard:
            starts = [at for at, id_ in enumerate(ids) if not at or not tokenizer.decode([id_]).isalpha()]
            for start, end in pairwise([*starts, len(ids)]):
                is_term = tokenizer.decode(ids[start:end]).strip().lower() in terms
                costs += [TERM_COST if is_term else 1] * (end - start)
            for at, rivals in enumerate(tokens.tolist()):
                ends = [end for end in (tuple(ids[start:at]) for start in range(at + 1)) if end in prefixes]
                for slot, token in enumerate(rivals):
                    if known := next((steps[end, token] for end in ends if (end, token) in steps), None):
                        features.append(known)
                        places.append((len(log_p), slot))
                log_p.append(logs[at])
    names = sorted({name for known in features for name in known})
    x = torch.tensor([[known.get(name, 0.0) for name in names] for known in features])
    at, log_p, costs = tuple(torch.tensor(places).T), torch.tensor(np.array(log_p)), torch.tensor(costs)
    weights = torch.tensor([float(name.endswith("bias")) for name in names], requires_grad=True)
    optimiser = torch.optim.Adam([weights], 0.1)
    for _ in range(400):
        optimiser.zero_grad()
        boosted = log_p.index_put(at, (x @ weights).clamp(min=0), accumulate=True)
        (-boosted.log_softmax(1)[:, 0] * costs).sum().backward()
        optimiser.step()
    fitted = {name: round(weight, 3) for name, weight in zip(names, weights.tolist(), strict=True)}
    Path(term_weights.__file__).with_name("weights.json").write_text(json.dumps(fitted, indent=1) + "\n")


def fit_corpus(seen: list[list[Evidence]]) -> None:
    validation = Evidence.join([clip for clips in seen for clip in clips[::10]])
    clips = [clip for clips in seen for at, clip in enumerate(clips) if at % 10]
    order = np.random.default_rng(0).permutation(len(clips))
    windows = [Evidence.join([clips[at] for at in some]) for some in np.array_split(order, len(clips) // 8)]
    write_weights(
        fitting.fit(untrained(Network.SPEECH, HIDDEN_UNITS), windows, validation, STEPS, RATE, DECAY)
    )


def kept(path: Path, make: Callable[[], object]) -> object:
    if not path.exists():
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def main(data: Path, work: Path, *models: Path) -> None:
    sets, seen, heard = prepare(data, work), [], []
    for hearing in map(Hearing, models):
        name = hearing.model.name
        seen += kept(work / f"evidence-{name}.pickle", partial(corpus_evidence, hearing, sets)).values()
        for domain in (CLINICAL, EARNINGS, GENERAL):
            heard += kept(
                work / f"likeliest-{name}-{domain}.pickle", partial(likeliest, hearing, sets[domain])
            )
    fit_terms(models[0], sets, heard)
    fit_corpus(seen)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
