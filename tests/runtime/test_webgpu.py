"""ONNX Runtime's WebGPU provider, in a plain session and in GenAI, with and without graph capture."""

import numpy as np
import pytest

import ngm_onnx
from tests.parity import (
    FP16,
    FP32,
    IDS,
    assert_parity,
    expected,
    transformed,
    with_each_corpus,
    without_rounded_activations,
)
from tests.runtime import soft_webgpu

HALF = 1.5 * FP16  # this provider also adds up in fp16
GENAI = [
    f"genai-{mode}-{precision}" for mode in ("webgpu", "captured") for precision in ("fp32", "fp16", "int4")
]
CHAT = [("append", IDS[2:9]), ("generate", 4), ("append", IDS[9:14]), ("generate", 3)]


@pytest.fixture(scope="module")
def on_gpu():
    return soft_webgpu.worker()


@pytest.fixture
def make(zoo, tmp_path):
    """A transformed file, the PyTorch model that it should match, and how closely."""

    def make(form):
        source = zoo.model("llama", form)
        if "int4" in form:
            return *without_rounded_activations("llama", source, tmp_path), HALF
        return transformed(source, tmp_path), "llama", HALF if "fp16" in form else FP32

    return make


@pytest.mark.parametrize("form", [*GENAI, "optimum"])
def test_prefills_steps_and_rewinds_in_a_plain_session(on_gpu, make, form):
    path, model, tolerance = make(form)
    logits, replayed_shapes = on_gpu(soft_webgpu.steps, path, IDS * 2, [3, 1, 1, 1, 18, 1, 4, 4, 4, 1, 1, 1])
    assert_parity(logits, expected(model, IDS * 2), tolerance)
    assert replayed_shapes == (2 if "captured" in form else 0)


@pytest.mark.parametrize("form", GENAI)
def test_two_chats_of_two_turns_in_genai(make, form):
    path, model, tolerance = make(form)
    seen = soft_webgpu.worker("genai")(soft_webgpu.genai_chats, path.parent, [CHAT, CHAT[::-1][1:]])
    wanted = np.stack([expected(model, context)[:, -1] for context, _ in seen], axis=1)
    assert_parity(np.array([logits for _, logits in seen]), wanted, tolerance)


@pytest.mark.parametrize("int64", ["0", "1"])
@pytest.mark.parametrize("form", [*GENAI, "genai-embeds", "genai-dml", "optimum"])
def test_the_memory_adds_nothing_on_the_host(on_gpu, zoo, tmp_path, form, int64):
    path = transformed(zoo.model("llama", form), tmp_path)
    (base_copies, base_on_host), (copies, on_host) = on_gpu(soft_webgpu.placement, path, enableInt64=int64)
    assert on_host == base_on_host
    # Without int64, Optimum's graph reads its mask on the host alone, so the mask is one more upload.
    assert copies == base_copies + ((form, int64) == ("optimum", "0"))


class _OnTheHost(ngm_onnx.SplicePass):
    def splice(self, into):
        into.add_to_stream(0, lambda h: into.op("Mod", h, 2.0, fmod=1))


def test_a_host_operator_would_show(on_gpu, zoo, tmp_path):
    path = ngm_onnx.transform(zoo.model("llama", GENAI[0]), tmp_path / "out", passes=[_OnTheHost()]).model
    (base_copies, _), (copies, on_host) = on_gpu(soft_webgpu.placement, path)
    assert copies > base_copies and "Mod" in on_host


@pytest.mark.parametrize("form", ["genai-captured-fp32", "genai-captured-fp16", "genai-embeds"])
def test_verify(on_gpu, zoo, tmp_path, form):
    path = ngm_onnx.transform(zoo.model("llama", form), tmp_path / "out").model
    found = on_gpu(ngm_onnx.verify, path, zoo.checkpoint("llama"), ["webgpu"])
    assert (found.failures, found.skipped, len(found.comparisons)) == ([], [], 4)


def test_generate(on_gpu, make):
    path, *_ = make("genai-captured-fp32")
    on_cpu = ngm_onnx.generate(path, IDS, max_new_tokens=20)
    assert (
        on_gpu(ngm_onnx.generate, path, IDS, device="webgpu", max_new_tokens=20).token_ids == on_cpu.token_ids
    )


@pytest.mark.parametrize("kind", ["terms", "neighbours", "mixture"])
@pytest.mark.parametrize("form", ["genai-captured-fp32", "genai-captured-fp16", "genai-webgpu-fp32"])
def test_the_corpus_memory_stays_on_the_device_and_is_right(on_gpu, zoo, tmp_path, form, kind):
    path = with_each_corpus(zoo.model("llama", form), tmp_path, kind)
    base, model = on_gpu(soft_webgpu.placement, path, enableInt64=str(int("captured" in form)))
    assert model == base
    assert on_gpu(ngm_onnx.verify, path, None, ["webgpu"]).failures == []
    assert on_gpu(soft_webgpu.steps, path, IDS, [3, 1, 1, 1])[1] == ("captured" in form)


def test_so_does_that_for_speech(on_gpu, zoo, tmp_path):
    path = with_each_corpus(zoo.model("whisper-even", "genai-fp32"), tmp_path, "terms")
    (base_copies, base_on_host), (copies, on_host) = on_gpu(soft_webgpu.placement, path)
    assert (copies, on_host) == (base_copies, base_on_host)
    assert on_gpu(ngm_onnx.verify, path, None, ["webgpu"]).failures == []
