"""`torch.onnx.export(dynamo=True)` on a thin wrapper, as people write one."""

import shutil
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

from onnxscript import FLOAT, INT64, script, values
from onnxscript import opset18 as op

from tests import zoo
from tests.zoo import genai
from tests.zoo.architectures import NEEDS_TRANSFORMERS_5


def export(arch, folder, **options):
    (partial(genai.call, _export) if arch in NEEDS_TRANSFORMERS_5 else _export)(arch, folder, **options)


def _export(arch, folder, cache=True, functions=False):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(
                zoo.checkpoint(arch), attn_implementation="eager"
            )

        def forward(self, input_ids, attention_mask, position_ids, past):
            state = DynamicCache() if cache else None
            for index, (key, value) in enumerate(past):
                state.update(key, value, index)
                state.layers[index].keys, state.layers[index].values = key, value
            output = self.model(input_ids, attention_mask, position_ids, state, use_cache=cache)
            return output.logits, [(layer.keys, layer.values) for layer in state.layers] if cache else []

    decoder = Decoder().eval()
    ids, past = torch.arange(6).reshape(2, 3), []
    if cache:
        layers = decoder.model(torch.arange(10).reshape(2, 5)).past_key_values.layers
        past = [(layer.keys.detach(), layer.values.detach()) for layer in layers if layer.keys is not None]
    mask = torch.ones(2, 8 if cache else 3, dtype=torch.int64)
    new = {0: "batch", 1: "sequence"}
    shapes = [
        new,
        {0: "batch", 1: "total"} if cache else new,
        new,
        [({0: "batch", 2: "past"},) * 2] * len(past),
    ]
    suffixes = [f"{index}.{kind}" for index in range(len(past)) for kind in ("key", "value")]
    shutil.copytree(
        zoo.checkpoint(arch), folder, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True
    )
    # Older releases of torch leave local functions in the file; newer ones inline them to convert the opset.
    keep = mock.patch("onnxscript.version_converter.convert_version") if functions else nullcontext()
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), keep:
        torch.onnx.export(
            decoder,
            (ids, mask, ids + 5, past),
            folder / "model.onnx",
            input_names=[
                "input_ids",
                "attention_mask",
                "position_ids",
                *(f"past_key_values.{s}" for s in suffixes),
            ],
            output_names=["logits", *(f"present.{s}" for s in suffixes)],
            dynamic_shapes=shapes,
            dynamo=True,
            optimize=not functions,
            custom_translation_table=_as_functions() if functions else None,
            opset_version=18 if functions else None,
            verbose=False,
        )


def _as_functions():
    """Translations that stay in the file as local functions, hiding the lookup and the additions."""
    import torch

    @script(values.Opset("local", 1))
    def lookup(weight: FLOAT, indices: INT64) -> FLOAT:
        return op.Gather(weight, indices)

    @script(values.Opset("local", 1))
    def plus(left: FLOAT, right: FLOAT) -> FLOAT:
        return op.Add(left, right)

    def embedding(weight, indices, padding_idx: int = -1):
        return lookup(weight, indices)

    def add(left, right):
        if isinstance(right, int | float):
            return op.Add(left, op.CastLike(right, left))
        return plus(left, right) if left.dtype.is_floating_point() else op.Add(left, right)

    return {torch.ops.aten.embedding.default: embedding, torch.ops.aten.add.Tensor: add}
