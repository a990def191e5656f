"""Fit the scorer's default weights: python benchmarks/fit_scorer.py DATA WORK MODEL...

Each model meets four domains, at corpus sizes from 400 tokens to the whole. With each corpus it reads:
text of the same domain; text of the others; sentences of the corpus itself; and such sentences after a
prompt that has stated them otherwise. The earnings calls and the judged texts are never seen.
It writes the weights with and without neighbours into the package. See docs/benchmarks.md.
"""

import json
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from itertools import islice, product
from pathlib import Path

import numpy as np
from domains import Domain, prepare

from ngm_onnx import CorpusPass, Index, ScorerWeights
from ngm_onnx.corpus.overlap import Overlap
from ngm_onnx.corpus.pruning import choose_passages, stretches
from ngm_onnx.corpus.retokenize import temporary_index
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.measure.tune import fitting
from ngm_onnx.measure.tune.evidence import Evidence, Observer
from ngm_onnx.measure.windows import sample_windows
from ngm_onnx.passes.corpus import features, scorer
from ngm_onnx.passes.settings import Network
from ngm_onnx.pipeline.keys import keys_of

FITTED = ("gsm8k", "wikitext", "other-python", "clinical")
RELATED_TOKENS = {400: 1200, 4_000: 1800, 30_000: 3000, None: 18_000}
"""By the corpus's size; None is the whole."""
UNRELATED_SHARE, RECITED_SHARE = 0.45, 0.02
HIDDEN_UNITS, STEPS, RATE = 48, 15_000, 6e-3


def all_names(network: Network) -> list[str]:
    return [name for some in features.names(network) for name in some]


def untrained(network: Network, units: int = HIDDEN_UNITS) -> ScorerWeights:
    rng, names = np.random.default_rng(0), all_names(network)
    hidden = {name: rng.normal(0, 0.05, units).tolist() for name in names}
    return ScorerWeights(hidden, [0.0] * units, rng.normal(0, 0.02, units).tolist())


def recitals(index: Index, tokens: float, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, int]]:
    """Sentences of the corpus, and from which token on each counts. Every other one is first stated with
    another word, which the second time is the right one."""
    text = "\n".join(index.decode(ids[:4000]) for _, ids in islice(index.each_document(), 200))
    sentences = [found.strip() for found in re.findall(r"[^.\n]{30,120}[.\n]", text) if found.count(" ") >= 5]
    words = re.findall(r"\w+", text)
    while tokens > 0 and sentences:
        sentence, before = str(rng.choice(sentences)), ""
        if rng.random() < 0.5:
            parts = sentence.split(" ")
            parts[rng.integers(len(parts) // 2, len(parts))] = str(rng.choice(words))
            sentence = " ".join(parts)
            between = rng.choice(sentences, rng.choice([0, 0, 1, 3])).tolist()
            before = " ".join([sentence, *between]) + str(rng.choice(["\n", " ", "\n\n"]))
        ids = np.array(index.encode(before + sentence))
        tokens -= len(ids) - (first := len(index.encode(before.rstrip())) + 3)
        if first < len(ids) - 1:
            yield ids, first


def counted_from(seen: Evidence, first: int) -> Evidence:
    kept = seen.position >= first - 1
    rows = (column[kept] for column in seen[:4])
    return Evidence(*rows, seen.position[kept] - (first - 1), seen.base_losses[first - 1 :])


def gather(
    model: Path, name: str, domains: dict[str, Domain], size: int | None, neighbours: bool, share: float
) -> dict[str, list[Evidence]]:
    seed = len(name) + len(model.name) + (size or 0)
    rng, tokens = np.random.default_rng(seed), int(RELATED_TOKENS[size] * share)
    with ExitStack() as temporary:
        index = Index(domains[name].index(model))
        if size:
            index = temporary.enter_context(
                temporary_index(stretches(index, choose_passages(index, size)), model)
            )
        keys = keys_of(ModelFiles.find(model), index, index.path) if neighbours else None
        observer = Observer(
            model,
            None,
            CorpusPass(index, untrained(Network.NEIGHBOURS if neighbours else Network.COUNTS), keys),
        )
        seen, overlap = defaultdict(list), Overlap(index)
        for other in FITTED:
            count = tokens if other == name else int(tokens * UNRELATED_SHARE / (len(FITTED) - 1))
            options = {"window": 512 if count > 2000 else 200, "max_tokens": count, "seed": seed}
            windows = sample_windows(model, domains[other].fit, None, corpora=[overlap], **options).windows
            seen["related" if other == name else "unrelated"] += map(observer.observe, windows)
        recited = [
            counted_from(observer.observe(ids), first)
            for ids, first in recitals(index, max(tokens * RECITED_SHARE, 400), rng)
        ]
        return seen | {"recited": [Evidence.join(recited)] if recited else []}


def without_neighbours(seen: Evidence) -> Evidence:
    """What the same window would have shown with counts alone."""
    names, wider = all_names(Network.COUNTS), all_names(Network.NEIGHBOURS)
    columns = seen.features[:, [wider.index(name) for name in names]]
    kept = columns[:, [names.index(f"share_{order}") for order in features.PLAN.orders]].any(1)
    return Evidence(
        columns[kept],
        np.ones(kept.sum(), np.float32),
        seen.p[kept],
        seen.wanted[kept],
        seen.position[kept],
        seen.base_losses,
    )


def fit(windows: dict[str, list[Evidence]], network: Network) -> None:
    validation = Evidence.join([window for some in windows.values() for window in some[::20]])
    fitted = [window for some in windows.values() for at, window in enumerate(some) if at % 20]
    write_weights(fitting.fit(untrained(network), fitted, validation, STEPS, RATE, decay=0.01))


def write_weights(weights: ScorerWeights) -> None:
    stored = Path(scorer.__file__).with_name(f"{weights.network.value}.json")
    stored.write_text(json.dumps(asdict(weights)).replace("], ", "],\n") + "\n")


def main(data: Path, work: Path, *models: Path) -> None:
    """Neighbours take a pass over the corpus. So only the first model has them for large ones."""
    domains, by_counts, by_neighbours = prepare(data, work), defaultdict(list), defaultdict(list)
    for model, name, size in product(models, FITTED, RELATED_TOKENS):
        is_first = model == models[0]
        neighbours = size <= 4000 if size else is_first and name != "other-python"
        saved = work / f"evidence-{model.name}-{name}-{size}.pickle"
        if not saved.exists():
            saved.write_bytes(
                pickle.dumps(gather(model, name, domains, size, neighbours, 1 if is_first else 0.5))
            )
        for kind, windows in pickle.loads(saved.read_bytes()).items():
            by_counts[kind] += map(without_neighbours, windows) if neighbours else windows
            by_neighbours[kind] += windows * neighbours
    fit(by_counts, Network.COUNTS)
    fit(by_neighbours, Network.NEIGHBOURS)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
