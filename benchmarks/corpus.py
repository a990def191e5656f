"""What the corpus memory does to perplexity, measured in the graph: python benchmarks/corpus.py DATA MODEL

The weights are tuned on the second half of each test file, and judged on the first. See docs/corpus.md.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import ngm_onnx
from ngm_onnx.measure.eval.perplexity import score_windows
from ngm_onnx.measure.statistics import over_tokens
from ngm_onnx.measure.windows import sample_windows

FILES = {
    "GSM8K": ("gsm8k-train.jsonl", "gsm8k-test.jsonl"),
    "WikiText-2": ("wikitext2-valid.txt", "wikitext2-test.txt"),
}
TOKENS, WINDOW = 15_000, 512


def main(data: Path, model: Path, scratch: Path) -> None:
    base, windows, losses = ngm_onnx.Runner(model), {}, {}
    for name, (_, test) in FILES.items():
        lines = (data / test).read_text(encoding="utf-8").splitlines(keepends=True)
        for part, some in (("judge", lines[: len(lines) // 2]), ("tune", lines[len(lines) // 2 :])):
            (scratch / f"{part}-{test}").write_text("".join(some), encoding="utf-8")
        judged = scratch / f"judge-{test}"
        windows[name] = sample_windows(model, judged, None, window=WINDOW, max_tokens=TOKENS).windows
        losses[name] = score_windows(base, windows[name], name).losses

    def report(corpus: str, text: str, weights: str, mixed: np.ndarray) -> None:
        change = over_tokens(mixed - losses[text]).as_percent()
        print(f"| {corpus} | {text} | {weights} | {np.exp(losses[text].mean()):.2f} | {change} |", flush=True)

    for name, (corpus, test) in FILES.items():
        index = ngm_onnx.build_index([data / corpus], model, scratch / name)
        tuned = ngm_onnx.tune(
            model, scratch / f"tune-{test}", corpus=index.path, ngm=False, budget=40_000
        ).recipe
        for label, recipe, texts in (("default", None, FILES), ("tuned", tuned, [name])):
            done = ngm_onnx.transform(
                model, scratch / "out", corpus=index.path, recipe=recipe, ngm=False, force=True
            )
            runner = ngm_onnx.Runner(done.model)
            for text in texts:
                report(name, text, label, score_windows(runner, windows[text], label).losses)
        print(tuned.corpus, file=sys.stderr)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(*map(Path, [*sys.argv[1:], folder]))
