"""Decoding speed against onnxruntime-genai and PyTorch hooks, all in one run. See docs/benchmarks.md."""

import argparse
import gc
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime_genai as genai
from workloads import TARGETS, prompts

import ngm_onnx
from ngm_onnx.cli.shared import table
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.measure.bench.timing import Ratio
from ngm_onnx.progress import progress
from ngm_onnx.text.chat import Chat

GENAI_DRAFTING = [(3, 4), (3, 8), (4, 8)]
"""Its n-gram sizes and draft lengths."""


class Run(NamedTuple):
    tokens: list[int]
    first_token_seconds: float
    decode_seconds: float

    @property
    def pace(self) -> float:
        return self.decode_seconds / max(len(self.tokens) - 1, 1)


Side = Callable[[list[int], int], Run]


def ours(generator: ngm_onnx.Generator, ids: list[int], most: int, **options) -> Run:
    result = generator.generate(ids, max_new_tokens=most, **options)
    return Run(result.token_ids, result.prefill_seconds, result.decode_seconds)


def on_every_core(folder: str) -> genai.Model:
    """Left to itself, GenAI takes half of them."""
    config = genai.Config(folder)
    config.overlay(
        json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": os.cpu_count()}}}})
    )
    return genai.Model(config)


def with_genai(model: genai.Model, ids: list[int], most: int, drafting: tuple[int, int] | None = None) -> Run:
    started, params = time.perf_counter(), genai.GeneratorParams(model)
    params.set_search_options(max_length=len(ids) + most, do_sample=False)
    if drafting:
        params.set_speculative_options(ngram_size=drafting[0], max_draft_tokens=drafting[1])
    generator = genai.Generator(model, params)
    generator.append_tokens(ids)
    prefilled = time.perf_counter()
    while not generator.is_done():
        generator.generate_next_token()
    seconds, tokens = time.perf_counter() - prefilled, generator.get_sequence(0)[len(ids) :].tolist()
    stop = [-1] * (len(tokens) < most)  # it took a step for the stop token, but leaves it out
    return Run(tokens + stop, prefilled - started, seconds)


def timed_generate(model: Any, ids: list[int], most: int) -> Run:
    """With the `generate` of transformers, which Optimum's models have too."""
    from torch import ones_like, tensor

    clock, prompt = [time.perf_counter()], tensor([ids])

    def tick(*_: object, **__: object) -> bool:
        return bool(clock.append(time.perf_counter()))

    made = model.generate(
        prompt, attention_mask=ones_like(prompt), max_new_tokens=most, stopping_criteria=[tick]
    )
    return Run(made[0, len(ids) :].tolist(), clock[1] - clock[0], clock[-1] - clock[1])


def with_hooks(source: str) -> Side:
    import transformers
    from hooks import NgmHooks

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32").eval()

    def run(ids: list[int], most: int) -> Run:
        with NgmHooks(model).attached():  # its pace is steady, so a short answer measures it
            return timed_generate(model, ids, min(most, 24))

    return run


def our_sides(args: argparse.Namespace) -> dict[str, Side]:
    runner, options = ngm_onnx.Runner(args.model), {"temperature": args.temperature, "seed": 0}
    generator = ngm_onnx.Generator(runner)
    sides: dict[str, Side] = {
        "ours plain": partial(ours, generator, draft=False, **options),
        "ours, context": partial(ours, generator, draft=True, **options),
    }
    if args.draft_corpus:
        with_corpus = ngm_onnx.Generator(runner, draft_corpus=args.draft_corpus)
        sides["ours, corpus"] = partial(ours, with_corpus, draft=True, **options)
    return sides


def genai_sides(folder: str | None) -> dict[str, Side]:
    if folder is None:
        return {}
    base = on_every_core(folder)
    return {
        "GenAI plain": partial(with_genai, base),
        "GenAI, its default threads": partial(with_genai, genai.Model(folder)),
        **{
            f"GenAI drafting {setting}": partial(with_genai, base, drafting=setting)
            for setting in GENAI_DRAFTING
        },
    }


def load_in_turn(loaders: list[Callable[[], dict[str, Side]]], number: int) -> dict[str, Side]:
    """Where its weights land in memory moves a session's speed by several percent, so each prompt gets new
    sessions, loaded in alternating order. Each side is run once to warm it."""
    gc.collect()
    loaded = {load: load() for load in loaders[:: -1 if number % 2 else 1]}
    sides = {name: side for load in loaders for name, side in loaded[load].items()}
    for side in sides.values():
        side(list(range(10, 18)), 2)
    return sides


def loops(tokens: list[int]) -> bool:
    """Whether half of an answer's 8-grams repeat earlier ones of its own."""
    grams = [tuple(tokens[i : i + 8]) for i in range(len(tokens) - 7)]
    return len(set(grams)) < len(grams) / 2


def speed_up(rows: list[dict[str, Run]], side: str, over: str) -> Ratio:
    """Total time for the same number of tokens, with a bootstrap interval over the prompts."""
    seconds = np.array([[row[s].pace * len(row["ours plain"].tokens) for s in (over, side)] for row in rows])
    picks = np.random.default_rng(0).integers(len(rows), size=(2000, len(rows)))
    samples = np.divide(*seconds[picks].sum(1).T)
    return Ratio(np.divide(*seconds.sum(0)), *np.percentile(samples, [2.5, 97.5]))


def report(results: dict[str, list[dict[str, Run]]], over: str) -> str:
    kept = {
        name: [row for row in rows if not loops(row["ours plain"].tokens)] for name, rows in results.items()
    }
    kept["loops"] = [row for name, rows in results.items() for row in rows if row not in kept[name]]
    kept = {name: rows for name, rows in kept.items() if rows}
    lines = [
        (f"over {over}", *(f"{name} ({len(rows)})" for name, rows in kept.items()), "mean of first four")
    ]
    for side in next(iter(kept.values()))[0]:
        ratios = {name: speed_up(rows, side, over) for name, rows in kept.items()}
        targets = [ratio for name, ratio in ratios.items() if name in TARGETS]
        cells = [f"{r.value:.2f} [{r.low:.2f}, {r.high:.2f}]" for r in ratios.values()]
        lines.append(
            (side, *cells, f"{np.exp(np.mean([np.log(r.value) for r in targets or [Ratio(np.nan)]])):.2f}")
        )
    return table(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", help="a transformed model")
    parser.add_argument("--genai", metavar="BASE", help="its base, as a GenAI folder")
    parser.add_argument("--hooks", metavar="HF_ID", help="its base in PyTorch")
    parser.add_argument("--draft-corpus", metavar="INDEX")
    parser.add_argument("--workloads", nargs="+")
    parser.add_argument("--prompts", type=int, default=10, help="of each workload")
    parser.add_argument("--max-new-tokens", type=int, default=192)
    parser.add_argument("--temperature", type=float, default=0.0, help="for our sides")
    parser.add_argument("--tuning", action="store_true", help="use the prompts that tuned the drafter")
    parser.add_argument("--log", type=Path, help="write every run here as JSON")
    args = parser.parse_args()

    hooks = {"PyTorch hooks": with_hooks(args.hooks)} if args.hooks else {}
    encode = Chat(ModelFiles.find(args.model).folder).encode
    results: dict[str, list[dict[str, Run]]] = {}
    chosen = {
        n: texts for n, texts in prompts(args.data, not args.tuning).items() if n in (args.workloads or [n])
    }
    rng = np.random.default_rng(0)
    for name, text in progress(
        "prompts", [(n, t) for n, texts in chosen.items() for t in texts[: args.prompts]]
    ):
        loaders = [partial(our_sides, args), partial(genai_sides, args.genai)]
        ids, sides = encode(text), load_in_turn(loaders, sum(map(len, results.values()))) | hooks
        row = {side: sides[side](ids, args.max_new_tokens) for side in rng.permutation(list(sides)).tolist()}
        results.setdefault(name, []).append({side: row[side] for side in sides})
        sides.clear()
        if args.log:
            args.log.write_text(json.dumps(results))
    for over in row.keys() & {"ours plain", "GenAI plain", "GenAI, its default threads", "PyTorch hooks"}:
        print(report(results, over), end="\n\n")
    rows = [row for rows in results.values() for row in rows]
    print(
        table(
            [
                ("side", "ms a token", "first token, ms", "same tokens as ours plain"),
                *(summary(rows, s) for s in rows[0]),
            ]
        )
    )


def summary(rows: list[dict[str, Run]], side: str) -> tuple[str, ...]:
    runs = [row[side] for row in rows]
    same = sum(row[side].tokens[:-1] == row["ours plain"].tokens[: len(row[side].tokens) - 1] for row in rows)
    pace = sum(run.decode_seconds for run in runs) / sum(len(run.tokens) - 1 for run in runs)
    first = np.mean([run.first_token_seconds for run in runs])
    return side, f"{pace * 1e3:.2f}", f"{first * 1e3:.0f}", f"{same} of {len(rows)}"


if __name__ == "__main__":
    main()
