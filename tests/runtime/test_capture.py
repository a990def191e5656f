"""Replayed steps: their fixed buffers and padded mask on the CPU, and the real thing on a GPU."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from ngm_onnx import Runner
from ngm_onnx.runtime import capture
from tests import parity

has_gpu = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
on_gpu = pytest.param("cuda", "genai-fp16", marks=pytest.mark.skipif(not has_gpu, reason="needs a GPU"))


@pytest.mark.parametrize(("device", "form"), [("cpu", "genai-fp32"), on_gpu])
def test_replays_survive_prefills_and_rewinds(zoo, tmp_path, monkeypatch, device, form):
    runner = Runner(parity.transformed(zoo.model("llama", form), tmp_path), device)
    assert runner.can_capture and runner.captures == (device == "cuda")
    runner.captures = True
    replayed, replay = [], capture.Replay.__call__
    monkeypatch.setattr(capture.Replay, "__call__", lambda *call: replayed.append(1) or replay(*call))
    ids = np.array([parity.IDS * 2])
    decoding, logits = runner.start(48), []
    for size in [3, 1, 1, 1, 18, 1, 4, 4, 4, 1, 1, 1]:
        start = decoding.length
        if size == 4:  # a draft that is turned down
            decoding.step(ids[:, :4])
            decoding.rewind(start)
        logits.append(decoding.step(ids[:, start : start + size]))
    assert len(replayed) == 6 + 5
    tolerance = parity.FP16 if device == "cuda" else parity.FP32
    parity.assert_parity(np.concatenate(logits, 1)[0], parity.expected("llama", ids[0]), tolerance)


@pytest.mark.parametrize(
    ("arch", "form"),
    [("llama", "optimum"), ("llama", "optimum-nocache"), ("lfm2", "genai-fp32"), ("gemma2", "genai-fp32")],
)
def test_a_cache_that_moves_or_evicts_is_not_captured(zoo, arch, form):
    assert not Runner(zoo.model(arch, form)).can_capture


def test_a_graph_that_needs_the_masks_width_is_not_captured(zoo):
    def expose_width(model):
        shape = next(node for node in model.graph if node.op_type == "Shape")
        model.graph.append(copy := ir.node("Identity", shape.outputs, outputs=[ir.val("width")]))
        model.graph.outputs.extend(copy.outputs)

    assert not Runner(zoo.model("llama", "genai-fp32"), edit=expose_width).can_capture
