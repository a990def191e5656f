"""Fit the scorer's default weights: python benchmarks/fit_scorer.py DATA WORK MODEL... [--neighbours]

Each model meets four domains, at corpus sizes from 400 tokens to the whole. With each corpus it reads:
text of the same domain; text of the others; sentences of the corpus itself; and such sentences after a
prompt that has stated them otherwise. The earnings calls and the judged texts are never seen.
It writes the weights into the package. See docs/benchmarks.md.
"""

import argparse
import json
import pickle
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np
from domains import Domain, prepare

from ngm_onnx import CorpusPass, Index, ScorerWeights
from ngm_onnx.corpus.overlap import Overlap
from ngm_onnx.corpus.pruning import choose_passages, stretches
from ngm_onnx.corpus.retokenize import documents_of, temporary_index
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.measure.tune import fitting
from ngm_onnx.measure.tune.evidence import Evidence, Observer
from ngm_onnx.measure.windows import sample_windows
from ngm_onnx.passes.corpus import scorer
from ngm_onnx.pipeline.keys import keys_of

FITTED = ("gsm8k", "wikitext", "other-python", "clinical")
RELATED_TOKENS = {400: 1200, 4_000: 1800, 30_000: 3000, None: 14_000}
"""By the corpus's size; None is the whole."""
UNRELATED_SHARE, RECITED_SHARE = 0.4, 0.03
HIDDEN_UNITS, STEPS, RATE = 32, 5000, 4e-3


def untrained(neighbours: bool) -> ScorerWeights:
    rng, names = (
        np.random.default_rng(0),
        [name for some in scorer.feature_names(neighbours) for name in some],
    )
    hidden = {name: rng.normal(0, 0.05, HIDDEN_UNITS).tolist() for name in names}
    return ScorerWeights(hidden, [0.0] * HIDDEN_UNITS, rng.normal(0, 0.02, HIDDEN_UNITS).tolist())


def recitals(index: Index, tokens: float, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, int]]:
    """Sentences of the corpus, and from which token on each counts. Every third is first stated with
    another word, which the second time is the right one."""
    text = "\n".join(index.decode(ids[:4000]) for _, ids in documents_of(index)[:200])
    sentences = [found.strip() for found in re.findall(r"[^.\n]{30,120}[.\n]", text) if found.count(" ") >= 5]
    words = re.findall(r"\w+", text)
    while tokens > 0 and sentences:
        sentence, before = str(rng.choice(sentences)), ""
        if rng.random() < 1 / 3:
            parts = sentence.split(" ")
            parts[rng.integers(len(parts) // 2, len(parts))] = str(rng.choice(words))
            sentence = " ".join(parts)
            before = sentence + str(rng.choice(["\n", " ", "\n\n"]))
        ids = np.array(index.encode(before + sentence))
        tokens -= len(ids) - (first := len(index.encode(before.rstrip())) + 3)
        if first < len(ids) - 1:
            yield ids, first


def counted_from(seen: Evidence, first: int) -> Evidence:
    kept = seen.position >= first - 1
    rows = (column[kept] for column in seen[:4])
    return Evidence(*rows, seen.position[kept] - (first - 1), seen.base_losses[first - 1 :])


def gather(
    model: Path, name: str, domains: dict[str, Domain], size: int | None, neighbours: bool
) -> list[Evidence]:
    seed = len(name) + len(model.name) + (size or 0)
    rng, tokens = np.random.default_rng(seed), RELATED_TOKENS[size]
    with ExitStack() as temporary:
        index = Index(domains[name].index(model))
        if size:
            index = temporary.enter_context(
                temporary_index(stretches(index, choose_passages(index, size)), model)
            )
        keys = keys_of(ModelFiles.find(model), index, index.path) if neighbours else None
        observer = Observer(model, None, CorpusPass(index, untrained(neighbours), keys))
        windows = []
        for other in FITTED:
            count = tokens if other == name else int(tokens * UNRELATED_SHARE / (len(FITTED) - 1))
            options = {"window": 512 if count > 2000 else 200, "max_tokens": count, "seed": seed}
            windows += sample_windows(
                model, domains[other].fit, None, corpora=[Overlap(index)], **options
            ).windows
        recited = [
            counted_from(observer.observe(ids), first)
            for ids, first in recitals(index, tokens * RECITED_SHARE + 100 * (size == 400), rng)
        ]
        return [
            *map(observer.observe, windows),
            *(Evidence.join(recited[at::4]) for at in range(min(len(recited), 4))),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument(
        "models", type=Path, nargs="+", help="with --neighbours, whole corpora go through the first"
    )
    parser.add_argument("--neighbours", action="store_true")
    args = parser.parse_args()
    domains, windows = prepare(args.data, args.work), []
    for model in args.models:
        for name in FITTED:
            for size in RELATED_TOKENS:
                is_slow = args.neighbours and (size or 10**9) > 4000
                if is_slow and (size is None) != (model == args.models[0] and name != "other-python"):
                    continue
                saved = args.work / f"evidence-{model.name}-{name}-{size}-{args.neighbours}.pickle"
                if not saved.exists():
                    saved.write_bytes(pickle.dumps(gather(model, name, domains, size, args.neighbours)))
                windows += pickle.loads(saved.read_bytes())
    fitted, validation = [w for at, w in enumerate(windows) if at % 16], Evidence.join(windows[::16])
    weights = fitting.fit(untrained(args.neighbours), fitted, validation, STEPS, RATE, decay=0.01)
    stored = Path(scorer.__file__).with_name("neighbours.json" if args.neighbours else "counts.json")
    stored.write_text(re.sub(r"(\], |\{)", "\\1\n", json.dumps(asdict(weights))).replace(" \n", "\n") + "\n")
    gain = (fitting.losses(validation, weights) - validation.base_losses).mean()
    print(f"{sum(len(w.base_losses) for w in windows):,} tokens; validation: {np.expm1(gain):+.1%}")


if __name__ == "__main__":
    main()
