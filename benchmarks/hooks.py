"""NGM as PyTorch hooks on transformers, timed beside `bench`'s figures. See docs/bench.md."""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

import ngm_onnx
from ngm_onnx.cli.shared import integers, table
from ngm_onnx.measure import reference
from ngm_onnx.measure.bench.timing import Ratio, Times, one_round, typical_ratio
from ngm_onnx.measure.bench.work import Case

BLOCKS = 6


class NgmHooks:
    """`with hooks.attached(): model.generate(...)`. A step costs the same at any length.

    It takes `input_ids` padded on the left. The cache may be cropped, as in prompt lookup, but not
    reordered, as in beam search.
    """

    def __init__(self, model: nn.Module, settings: ngm_onnx.NgmSettings | None = None) -> None:
        self._model, self._settings = model, settings or ngm_onnx.NgmSettings()
        stack = reference.decoder_layers(model)
        self._layers = [stack[index] for index in self._settings.layers_of(len(stack))]
        self._table = model.get_input_embeddings().weight
        sizes = torch.tensor(self._settings.ngrams, device=self._table.device)[:, None]
        self._window = max(self._settings.ngrams)
        self._average = (torch.arange(self._window, 0, -1, device=sizes.device) <= sizes) / sizes
        self._gate = reference.GATES[self._settings.gate]
        self._ids = torch.empty(0, 0)
        """The ids by position, after a window's worth of -1, which also marks padding."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(self._model.register_forward_pre_hook(self._look_up, with_kwargs=True))
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(self._inject))
            yield

    def _look_up(self, _model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Form g once a step, for all layers."""
        ids, cache = args[0] if args else kwargs["input_ids"], kwargs.get("past_key_values")
        if (mask := kwargs.get("attention_mask")) is not None:
            ids = ids.masked_fill(mask[:, -ids.shape[1] :] == 0, -1)
        past = 0 if cache is None else cache.get_seq_length()
        start = past + self._window - 1
        end = start + ids.shape[1]
        if len(self._ids) != len(ids):
            self._ids = ids[:, :0]
        if end > self._ids.shape[1]:
            self._ids = functional.pad(self._ids, (0, end), value=-1)
        self._ids[:, start:end] = ids
        recent = self._ids[:, past:end]
        e = self._table[recent].float() * (recent >= 0)[..., None]
        g = self._average @ e.unfold(1, self._window, 1).mT
        self._directions, self._scaled = functional.normalize(g, dim=-1).mT, self._settings.scale * g

    def _inject(self, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        h = output if isinstance(output, Tensor) else output[0]
        cosine = functional.normalize(h.float(), dim=-1)[:, :, None] @ self._directions
        h = h + (self._gate(cosine) @ self._scaled)[:, :, 0].to(h.dtype)
        return h if isinstance(output, Tensor) else (h, *output[1:])


@torch.inference_mode()
def time_hooks(model: nn.Module, case: Case, seconds: float) -> tuple[float, Ratio]:
    """The plain model's median time, and the hooked one's over it. Both use the same weights."""
    hooks, config = NgmHooks(model), model.config
    new = case.length if case.phase == "prefill" else 1
    ids = torch.randint(config.vocab_size, (case.batch, new), device=model.device)
    cache = transformers.DynamicCache()
    if case.phase == "decode":  # as in `bench`, a cache of zeros stands in for a long prefill
        model(ids, past_key_values=cache)
        for layer in cache.layers:
            layer.keys, layer.values = (
                rows.new_zeros(*rows.shape[:2], case.length - 1, rows.shape[3])
                for rows in (layer.keys, layer.values)
            )

    def step() -> None:
        past = cache if case.phase == "decode" else transformers.DynamicCache()
        model(ids, past_key_values=past, logits_to_keep=1).logits.cpu()
        past.crop(case.length - 1)

    def hooked() -> None:
        with hooks.attached():
            step()

    calls, ratios, plain = {"plain": step, "hooked": hooked}, [], []
    one_round(Times(), calls, 0)
    number, started = 0, time.perf_counter()
    while len(ratios) < 2 or time.perf_counter() < started + seconds:
        times, deadline = Times(), time.perf_counter() + seconds / BLOCKS
        while not times or time.perf_counter() < deadline:
            one_round(times, calls, number := number + 1)
        ratios.append(typical_ratio(times["hooked"], times["plain"]))
        plain += times["plain"]
    return median(plain), Ratio.of(ratios)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the PyTorch model: a Hub id or a folder")
    parser.add_argument("model", help="the same model in ONNX, transformed with the default settings")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32", help="in PyTorch")
    parser.add_argument("--lengths", type=integers, default=(256, 1024, 2048, 4096), metavar="N,N")
    parser.add_argument("--batches", type=integers, default=(1, 8), metavar="N,N")
    parser.add_argument("--seconds", type=float, default=8.0, help="for each case, on each side")
    parser.add_argument("--loads", type=int, default=8, help="as in bench")
    options = vars(parser.parse_args(argv))
    source, dtype = options.pop("source"), options.pop("dtype")

    found = ngm_onnx.bench(**options)
    model = (
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(options["device"]).eval()
    )
    rows: list[Sequence[object]] = [
        ("case", "transformers ms", "with hooks", "ONNX Runtime ms", "with ngm_onnx")
    ]
    for timing in found.timings:
        plain, ratio = time_hooks(model, timing.case, options["seconds"])
        ours = f"{timing.base_seconds * 1e3:.2f}", timing.ratio.as_overhead()
        rows.append((timing.case, f"{plain * 1e3:.2f}", ratio.as_overhead(), *ours))
    print("\n".join([table(rows), *(f"skipped: {reason}" for reason in found.skipped)]))


if __name__ == "__main__":
    main()
