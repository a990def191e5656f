"""Start an ONNX Runtime session on the device that was asked for, or say why not."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from ngm_onnx.decoder.files import external_tensors
from ngm_onnx.errors import NgmError, first_line, install_command
from ngm_onnx.progress import Remarks

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_FATAL_ONLY = 4  # errors reach the user as exceptions; the log would say them twice


def open_session(
    model: ir.Model, device: str, options: ort.SessionOptions | None = None, capture: bool = False
) -> ort.InferenceSession:
    """A session for a model in memory, whose external weights stay where they are.

    With `capture`, a CUDA session can record graphs, unless ONNX Runtime refuses that for this model.
    """
    require(device)
    options = options or ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if folder := resolve_weights(model):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    content = ir.to_proto(model).SerializeToString()

    def start(**settings: int) -> ort.InferenceSession:
        return ort.InferenceSession(content, options, [(_PROVIDERS[device], settings)], enable_fallback=False)

    try:
        session = _on_cuda(start, capture) if device == "cuda" else start()
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise NgmError(f"ONNX Runtime cannot load the model on {device}: {first_line(error)}") from error
    if session.get_providers()[0] != _PROVIDERS[device]:
        raise NgmError("CUDA did not start: it needs the CUDA and cuDNN libraries of the 'gpu' extra")
    return session


def require(device: str) -> None:
    """Say what is missing, if anything. Left to itself, ONNX Runtime would warn and run on the CPU."""
    if device not in _PROVIDERS:
        raise NgmError(f"device must be cpu or cuda, not {device!r}")
    if device == "cuda":
        _load_cuda()


def captures_graphs(session: ort.InferenceSession) -> bool:
    return session.get_provider_options()[_PROVIDERS["cuda"]].get("enable_cuda_graph") == "1"


@cache
def _load_cuda() -> None:
    if _PROVIDERS["cuda"] not in ort.get_available_providers():
        raise NgmError(
            "this onnxruntime has no CUDA provider: run pip uninstall onnxruntime, "
            f"then {install_command('gpu')}"
        )
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        driver = ctypes.CDLL(name)
    except OSError as error:
        raise NgmError(f"CUDA needs an NVIDIA driver, and {name} cannot be loaded") from error
    if code := driver.cuInit(0):
        raise NgmError(f"the NVIDIA driver finds no GPU that it can use (CUDA error {code})")
    with redirect_stdout(Remarks()):  # it prints each library that it misses
        ort.preload_dlls()


def _on_cuda(start: Callable[..., ort.InferenceSession], capture: bool) -> ort.InferenceSession:
    """TF32 is off, since it rounds the factors of an fp32 product to the precision of fp16."""
    try:
        return start(use_tf32=0, enable_cuda_graph=int(capture))
    except Exception as error:
        if not capture or "graph capture" not in str(error):
            raise
        return start(use_tf32=0)


def resolve_weights(model: ir.Model) -> Path | None:
    """Point external tensors past their links, which runtimes refuse. Returns the folder that they are in."""
    tensors = list(external_tensors(model))
    real = {path: Path(path).resolve() for path in {tensor.path for _, tensor in tensors}}
    if not real:
        return None
    folder = Path(os.path.commonpath([path.parent for path in real.values()]))
    for value, old in tensors:
        location = real[old.path].relative_to(folder).as_posix()
        new = ir.ExternalTensor(
            location, old.offset, old.length, old.dtype, shape=old.shape, name=str(old.name), base_dir=folder
        )
        if node := value.producer():
            node.attributes["value"] = ir.AttrTensor("value", new)
        else:
            value.const_value = new
    return folder
