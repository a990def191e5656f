"""Static quantisation, and graphs of fixed shapes."""

import logging
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

from tests import zoo

LENGTH = 24
_NEAR_THE_MASK = re.compile(r"/model/\w+|.*self_attn/(Softmax|Slice_\d+|Add_2)")


def quantize(arch, folder, form, **options):
    """`form` is QDQ or QOperator. By default every operator that can be is quantised."""
    from onnxruntime import quantization

    from tests.driver import (
        Driver,
    )  # not above: the CUDA tests choose their onnxruntime after importing the zoo

    if form == "QOperator":
        options |= dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
    graph, rng = Driver(source := zoo.model(arch)), np.random.default_rng(0)

    def sample():
        ids = rng.integers(512, size=(1, 40))
        _, cache = graph.step(ids[:, :20], np.ones((1, 20)), graph.empty_cache(1))
        return graph.feeds(ids[:, 20:], np.ones((1, 40)), cache)

    samples = mock.Mock(
        quantization.CalibrationDataReader, get_next=iter([*(sample() for _ in range(8)), None]).__next__
    )
    shutil.copytree(source.parent, folder, dirs_exist_ok=True)
    # The mask's lowest number would take up the whole range, and leave the scores none.
    masked = [node.name for node in onnx.load(source).graph.node if _NEAR_THE_MASK.fullmatch(node.name)]
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        logging.disable(logging.WARNING)
        plain = shutil.copy(source, Path(scratch))  # it writes beside its input
        format_ = quantization.QuantFormat[form]
        quantization.quantize_static(
            plain, folder / source.name, samples, format_, nodes_to_exclude=masked, **options
        )
        logging.disable(logging.NOTSET)


def fixed_cache(arch, folder, step, kind):
    """As people export for an NPU: `step` tokens at a time, and a cache of LENGTH positions.

    It is either `appended` to and padded on the left, or `scattered` into at cache_position.
    """
    import torch
    from transformers import AutoModelForCausalLM

    class Cache:
        def __init__(self, past, where):
            self.past, self.where, self.present = past, where, []

        def update(self, key, value, layer, *_):
            pairs = zip(self.past[2 * layer : 2 * layer + 2], (key, value), strict=True)
            if kind == "appended":
                self.present += [torch.cat(pair, 2) for pair in pairs]
            else:
                self.present += [old.index_copy(2, self.where, new) for old, new in pairs]
            return self.present[-2:]

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(
                zoo.checkpoint(arch), attn_implementation="eager"
            )

        def forward(self, input_ids, attention_mask, position_ids, cache_position, past):
            where = torch.arange(LENGTH, LENGTH + step) if kind == "appended" else cache_position
            seen = (torch.arange(attention_mask.shape[1]) <= where[:, None]) & (
                attention_mask[:, None, None] > 0
            )
            cache, bias = Cache(past, where), torch.where(seen, 0.0, -1e9)
            output = self.model(input_ids, bias, position_ids, cache, cache_position=where, use_cache=False)
            return output.logits, cache.present

    decoder, ids = Decoder().eval(), torch.arange(step)[None]
    config, suffixes = decoder.model.config, [f"{n}.{part}" for n in range(4) for part in ("key", "value")]
    past = [torch.zeros(1, config.num_key_value_heads, LENGTH, config.head_dim) for _ in suffixes]
    mask = torch.ones(1, LENGTH + step * (kind == "appended"), dtype=torch.int64)
    names = ["input_ids", "attention_mask", "position_ids", "cache_position"]
    shutil.copytree(
        zoo.checkpoint(arch), folder, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True
    )
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            decoder,
            (ids, mask, ids + 1, ids[0] + 2, past),
            folder / "model.onnx",
            input_names=[*names, *(f"past_key_values.{suffix}" for suffix in suffixes)],
            output_names=["logits", *(f"present.{suffix}" for suffix in suffixes)],
            dynamo=True,
            verbose=False,
        )
