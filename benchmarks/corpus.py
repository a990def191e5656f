"""What the corpus memory gains, measured through the transformed file:
python benchmarks/corpus.py DATA WORK MODEL

Each row is one corpus with one kind of weights. See docs/corpus.md.
"""

import argparse
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
from domains import Domain, prepare

import ngm_onnx
from ngm_onnx.corpus.overlap import Overlap
from ngm_onnx.measure.eval.lines import exact_lines
from ngm_onnx.measure.eval.perplexity import score_windows
from ngm_onnx.measure.scoring import Scores
from ngm_onnx.measure.statistics import over_tokens
from ngm_onnx.measure.windows import sample_windows
from ngm_onnx.text.tokens import load_tokenizer

WEIGHTS = ("mixture", "defaults", "tuned", "neighbours", "neighbours-tuned")
UNRELATED = {"wikitext": "gsm8k"}
"""For every other corpus it is WikiText-2."""
UNRELATED_TOKENS = 3000


def judged(model: Path, domain: Domain, tokens: int) -> list[np.ndarray]:
    held = [Overlap(ngm_onnx.Index(domain.index(model)))]
    return sample_windows(model, domain.judge, None, window=512, max_tokens=tokens, corpora=held).windows


def lines(model: Path, windows: list[np.ndarray], best: np.ndarray, base_best: np.ndarray) -> str:
    right, base = (exact_lines(load_tokenizer(model), windows, ids) for ids in (best, base_best))
    change = over_tokens(right - base).as_points()
    return f"{right.mean():.1%} of {len(right)} (base {base.mean():.1%}), {change}"


def options(model: Path, domain: Domain, weights: str) -> dict:
    neighbours = weights.startswith("neighbours")
    if weights == "mixture":
        return {"recipe": ngm_onnx.Recipe(None, ngm_onnx.CorpusWeights())}
    if weights.endswith("tuned"):
        tuned = ngm_onnx.tune(model, domain.fit, corpus=domain.index(model), neighbours=neighbours, ngm=False)
        return {"recipe": tuned.recipe, "neighbours": neighbours}
    return {"neighbours": neighbours}


def main(args: argparse.Namespace, output: Path) -> None:
    model, domains = args.model, prepare(args.data, args.work)

    @cache
    def base(name: str, tokens: int) -> tuple[list[np.ndarray], Scores]:
        windows = judged(model, domains[name], tokens)
        return windows, score_windows(ngm_onnx.Runner(model), windows, "base")

    print("| Corpus | Weights | Seconds | Bytes a token | Perplexity | Unrelated | Top-1 | Lines |")
    for name in args.domains:
        index = domains[name].index(model)
        for weights, size in ((weights, size) for weights in args.weights for size in args.sizes):
            start, chosen = time.perf_counter(), options(model, domains[name], weights)
            done = ngm_onnx.transform(
                model, output, corpus=index, corpus_size=size, ngm=False, force=True, **chosen
            )
            seconds, runner = time.perf_counter() - start, ngm_onnx.Runner(done.model)
            (windows, before), (others, others_before) = (
                base(name, args.tokens),
                base(UNRELATED.get(name, "wikitext"), UNRELATED_TOKENS),
            )
            after, others_after = (score_windows(runner, some, weights) for some in (windows, others))
            targets, held = np.concatenate([ids[1:] for ids in windows]), done.memory.corpus["tokens"]
            cells = [
                f"{name}, {held:,} tokens, base {np.exp(before.losses.mean()):.2f}",
                weights,
                f"{seconds:.0f}",
                f"{done.tables.stat().st_size / held:.1f}",
                over_tokens(after.losses - before.losses).as_percent(),
                over_tokens(others_after.losses - others_before.losses).as_percent(),
                over_tokens(1.0 * (after.best == targets) - (before.best == targets)).as_points(),
                lines(model, windows, after.best, before.best) if "python" in name else "",
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("data", "work", "model"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("--domains", nargs="+", default=["gsm8k", "wikitext", "python", "earnings"])
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=["mixture", "defaults"])
    parser.add_argument("--sizes", nargs="+", default=[None], help="values of --corpus-size")
    parser.add_argument("--tokens", type=int, default=12_000)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch) / "model")
