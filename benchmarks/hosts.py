"""Our loop against the file's own host, by context length: python benchmarks/hosts.py DATA MODEL

The host is GenAI for a GenAI folder, and otherwise Optimum. The prompts are stretches of WikiText-2.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

from sides import Run, Side, load_in_turn, on_every_core, ours, timed_generate, with_genai

import ngm_onnx
from ngm_onnx.cli.shared import integers
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.measure.bench.timing import Ratio
from ngm_onnx.text.chat import Chat


def host_of(model: Path) -> dict[str, Side]:
    if (model / "genai_config.json").exists():
        return {"host": partial(with_genai, on_every_core(str(model)))}
    from optimum.onnxruntime import ORTModelForCausalLM

    return {"host": partial(timed_generate, ORTModelForCausalLM.from_pretrained(model))}


def our_loop(model: Path) -> dict[str, Side]:
    generator = ngm_onnx.Generator(model)
    return {"plain": partial(ours, generator, draft=False), "default": partial(ours, generator)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--lengths", type=integers, default=(256, 1024, 4096))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=48)
    args = parser.parse_args()
    wikitext = (args.data / "wikitext2-test.txt").read_text(encoding="utf-8")[:400_000]
    text = Chat(ModelFiles.find(args.model).folder).encode(wikitext, raw=True)
    runs: dict[int, list[dict[str, Run]]] = {length: [] for length in args.lengths}
    for number in range(args.rounds):
        sides = load_in_turn([partial(host_of, args.model), partial(our_loop, args.model)], number)
        for length, rows in runs.items():
            ids, order = text[number * 5000 :][:length], list(sides)[:: -1 if number % 2 else 1]
            rows.append({name: sides[name](ids, args.new_tokens) for name in order})
        sides.clear()
    print("| Tokens | Host's first token | Our speed-up | Host's later ones | Our speed-up | Drafting's |")
    for length, rows in runs.items():

        def faster(side: str, over: str, what: str, rows: list[dict[str, Run]] = rows) -> str:
            ratio = Ratio.of([getattr(row[over], what) / getattr(row[side], what) for row in rows])
            return f"{ratio.value:.2f} [{ratio.low:.2f}, {ratio.high:.2f}]"

        first, pace = (
            median(getattr(row["host"], what) for row in rows) for what in ("first_token_seconds", "pace")
        )
        cells = (
            f"{length:,}",
            f"{first:.2f} s",
            faster("plain", "host", "first_token_seconds"),
            f"{pace * 1e3:.1f} ms",
            faster("plain", "host", "pace"),
            faster("default", "plain", "pace"),
        )
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
