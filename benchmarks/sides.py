"""The ways to generate that run in this process, each as a function of a prompt and a limit."""

import gc
import json
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import onnxruntime_genai as genai

import ngm_onnx

GENAI_DRAFTING = [(3, 4), (3, 8), (4, 8)]
"""Its n-gram sizes and draft lengths."""
UNTOLD_STOP = -1


class Run(NamedTuple):
    tokens: list[int]
    first_token_seconds: float
    decode_seconds: float
    peak_bytes: int | None = None

    @property
    def pace(self) -> float:
        return self.decode_seconds / max(len(self.tokens) - 1, 1)


Side = Callable[[list[int], int], Run]


class OneTokenAStep(ngm_onnx.Generator):
    """No drafts and no filled steps, as any other host runs the file."""

    def _plan(self, *_: object) -> tuple[bool, bool]:
        return False, False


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
    stop = [UNTOLD_STOP] * (len(tokens) < most)  # it took a step for the stop token, but leaves it out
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
