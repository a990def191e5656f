"""Does NGM lower perplexity, and does each of its parts matter? Prints a Markdown table, row by row.

    python benchmarks/ablation.py DATA MODEL...

DATA holds wikitext2-test.txt, gsm8k-test.jsonl and humaneval.jsonl. Each MODEL is an export with no memory.
"""

import argparse
from pathlib import Path

import onnx_ir as ir

import ngm_onnx
from ngm_onnx import NgmPass, NgmSettings, Runner, Splice
from ngm_onnx.measure.eval.perplexity import score_windows
from ngm_onnx.measure.scoring import perplexity_of
from ngm_onnx.measure.statistics import Difference, over_tokens
from ngm_onnx.measure.windows import sample_windows

TEXTS = {"WikiText-2": "wikitext2-test.txt", "GSM8K": "gsm8k-test.jsonl", "HumanEval": "humaneval.jsonl"}


class RandomVectors(NgmPass):
    """In each average's place, a vector of its length that points anywhere."""

    def vectors(self, into: Splice) -> ir.Value:
        g = super().vectors(into)
        noise = into.op("LpNormalization", into.op("RandomNormalLike", g, seed=0.0), axis=3)
        return into.op("Mul", noise, into.op("Sqrt", into.op("ReduceSum", into.op("Mul", g, g), [3])))


def variants(scale: float) -> dict[str, NgmPass]:
    return {
        "default": NgmPass(NgmSettings(scale=scale)),
        "no ReLU": NgmPass(NgmSettings(scale=scale, gate="signed")),
        "no gate": NgmPass(NgmSettings(scale=scale, gate="none")),
        "random vectors": RandomVectors(NgmSettings(scale=scale)),
    }


def report(model: Path, text: str, variant: str, tokens: int, base: float, difference: Difference) -> None:
    cells = (model.name, text, variant, f"{tokens:,}", f"{base:.2f}", difference.as_percent())
    print("|", " | ".join(cells), "|", difference.verdict(), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=4_000, help="of each text, for the fixed variants")
    parser.add_argument("--budget", type=int, default=50_000, help="of each tune; 0 leaves tuning out")
    parser.add_argument("--scale", type=float, default=NgmSettings().scale, help="of the fixed variants")
    args = parser.parse_args()
    print("| Model | Text | Variant | Tokens | Base perplexity | Change [95% interval] | Verdict |")
    print("|---|---|---|---:|---:|---|---|")
    for model in args.models:
        windows = {
            text: sample_windows(model, args.data / file, None, window=256, max_tokens=args.tokens).windows
            for text, file in TEXTS.items()
        }
        base = {}
        for variant, edit in ({"base": None} | variants(args.scale)).items():
            runner = Runner(model, edit=edit)
            for text in TEXTS:
                losses = score_windows(runner, windows[text], variant).losses
                without = base.setdefault(text, losses)
                if edit:
                    report(
                        model,
                        text,
                        variant,
                        len(losses),
                        perplexity_of(without),
                        over_tokens(losses - without),
                    )
            del runner
        for text, file in TEXTS.items() if args.budget else ():
            done = ngm_onnx.tune(model, args.data / file, budget=args.budget)
            best = done.ngm.settings
            variant = f"tuned: layers {list(best.layers)}, n {list(best.ngrams)}, scale {best.scale:g}"
            report(
                model, text, variant, done.held_out_tokens, done.ngm.perplexity_without, done.ngm.difference
            )


if __name__ == "__main__":
    main()
