"""Where ONNX Runtime's CUDA provider puts our operators, and what it asks of CUDA in a step.

A CPU-only operator or type, or a size from `Shape` that enters the arithmetic, shows as a copy.
"""

import platform
import shutil
from types import SimpleNamespace

import pytest

import ngm_onnx
from ngm_onnx.cli import main
from ngm_onnx.runtime import providers
from tests.parity import with_each_corpus
from tests.runtime import idle_cuda

needs_stand_ins = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("gcc"),
    reason="the stand-ins for CUDA need gcc on x86-64 Linux",
)


@pytest.fixture(params=["ngm", "terms", "neighbours", "mixture"])
def make(request, zoo, tmp_path):
    if request.param == "ngm":
        return lambda form: ngm_onnx.transform(zoo.model("llama", form), tmp_path / "ngm").model
    return lambda form: with_each_corpus(zoo.model("llama", form), tmp_path, request.param)


def placement(path):
    return idle_cuda.worker()(idle_cuda.placement, path).values()


@needs_stand_ins
@pytest.mark.parametrize("form", ["optimum-opset14", "optimum", "optimum-fp16", "genai-fp16"])
def test_the_memory_adds_no_copy_between_host_and_device(make, form):
    base, model = placement(path := make(form))
    assert (model.copies, model.captures) == (base.copies, base.captures), model.on_host - base.on_host
    base_step, step = (idle_cuda.worker()(idle_cuda.steps, path, [4, 1], side)[1] for side in (True, False))
    assert step["launches"] > base_step["launches"]
    assert step["host_copies"] == base_step["host_copies"]


@needs_stand_ins
def test_in_fp32_only_the_attention_operator_lacks_a_kernel(make):
    """The base model's own are on the host too. The Reshape is a view of what one of them wrote."""
    base, model = placement(make("genai-fp32"))
    assert (model.on_host - base.on_host).keys() <= {"GroupQueryAttention", "Reshape"}
    assert "GroupQueryAttention" in base.on_host
    assert not model.captures


@needs_stand_ins
def test_nor_does_the_memory_for_speech(zoo, tmp_path):
    base, model = placement(with_each_corpus(zoo.model("whisper-even", "genai-fp16"), tmp_path, "terms"))
    assert (model.copies, model.on_host) == (base.copies, base.on_host)


class _SizeInArithmetic(ngm_onnx.SplicePass):
    def splice(self, into):
        into.add_to_stream(0, lambda h: into.op("Mul", h, into.op("Cast", into.op("Size", h), to=1)))


class _NoKernel(ngm_onnx.SplicePass):
    def splice(self, into):
        into.add_to_stream(0, lambda h: into.op("Hardmax", h))


@needs_stand_ins
@pytest.mark.parametrize("fault", [_SizeInArithmetic, _NoKernel])
def test_a_fault_would_show(zoo, tmp_path, fault):
    path = ngm_onnx.transform(zoo.model("llama", "genai-fp16"), tmp_path / "ngm", passes=[fault()]).model
    base, model = placement(path)
    assert model.copies > base.copies and base.captures and not model.captures


@pytest.mark.parametrize("form", ["genai-fp16", "genai-fp32", "optimum"])
def test_no_gathernd_which_reads_freed_memory_when_captured_before_1_31(make, form):
    graphs = []
    ngm_onnx.Runner(make(form), edit=graphs.append)
    assert "GatherND" not in {node.op_type for node in graphs[0].graph if node.name.startswith("ngm_onnx/")}


@needs_stand_ins
def test_short_steps_are_captured_once_and_then_replayed(make):
    sizes = [4, 1, 1, 1, 30, 1, 17, 17, 17, 18, 18]
    calls = idle_cuda.worker()(idle_cuda.steps, make("genai-fp16"), sizes)
    assert [step["captures"] for step in calls] == [0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0]
    assert [step["replays"] for step in calls] == [0, 0, 1, 1, 0, 1, 0, 1, 1, 0, 0]
    assert calls[3]["launches"] == 0


def _no_driver(name):
    raise OSError(name)


@pytest.mark.parametrize(
    ("available", "driver", "message"),
    [
        ([], None, "no CUDA provider"),
        (["CUDAExecutionProvider"], _no_driver, "needs an NVIDIA driver"),
        (["CUDAExecutionProvider"], lambda name: SimpleNamespace(cuInit=lambda flags: 100), "finds no GPU"),
    ],
)
def test_what_is_missing_is_named(zoo, monkeypatch, capsys, available, driver, message):
    providers._load_cuda.cache_clear()
    monkeypatch.setattr(providers.ort, "get_available_providers", lambda: available)
    monkeypatch.setattr(providers, "ctypes", SimpleNamespace(CDLL=driver))
    assert main(["generate", str(zoo.model("llama")), "Hi", "--device", "cuda"]) == 1
    assert message in capsys.readouterr().err
