"""Start an ONNX Runtime session on the device that was asked for, or say why not."""

import ctypes
import os
import sys
from contextlib import redirect_stdout, suppress
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ngm_onnx.decoder.files import external_tensors
from ngm_onnx.errors import NgmError, first_line, install_command, naming_extras
from ngm_onnx.progress import Remarks

_PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
_WEBGPU_CAPTURE = "ep.webgpuexecutionprovider.enableGraphCapture"
_FATAL_ONLY = 4  # errors reach the user as exceptions; the log would say them twice


def open_session(
    model: ir.Model, device: str, options: ort.SessionOptions | None = None, capture: bool = False
) -> ort.InferenceSession:
    """A session for a model in memory, whose external weights stay where they are.

    With `capture`, a GPU's session can record graphs, unless ONNX Runtime refuses that for this model.
    """
    require(device)
    options = _prepared(options or ort.SessionOptions(), folder := resolve_weights(model))
    content = ir.to_proto(model).SerializeToString()

    def start(capture: bool) -> ort.InferenceSession:
        # WebGPU's settings go into the options, and cannot be taken out again for a second try.
        settings = _prepared(ort.SessionOptions(), folder) if device == "webgpu" else options
        if device == "webgpu":
            settings.enable_mem_pattern = False
            settings.add_provider_for_devices(_webgpu_devices(), {"enableGraphCapture": str(int(capture))})
            return ort.InferenceSession(content, settings, enable_fallback=False)
        # TF32 is off, since it rounds the factors of an fp32 product to the precision of fp16.
        own = {"use_tf32": 0, "enable_cuda_graph": int(capture)} if device == "cuda" else {}
        return ort.InferenceSession(content, settings, [(_PROVIDERS[device], own)], enable_fallback=False)

    try:
        try:
            session = start(capture)
        except Exception as error:
            if not capture or "graph capture" not in str(error):
                raise
            session = start(capture=False)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise NgmError(f"ONNX Runtime cannot load the model on {device}: {first_line(error)}") from error
    if session.get_providers()[0] != _PROVIDERS[device]:
        raise NgmError(f"{device} did not start; CUDA needs the CUDA and cuDNN libraries of the 'gpu' extra")
    return session


def require(device: str) -> None:
    """Say what is missing, if anything. Left to itself, ONNX Runtime would warn and run on the CPU."""
    if device not in _PROVIDERS:
        raise NgmError(f"device must be cpu, cuda or webgpu, not {device!r}")
    if device == "cuda":
        _load_cuda()
    if device == "webgpu":
        _webgpu_devices()


def captures_graphs(session: ort.InferenceSession, device: str) -> bool:
    if device == "webgpu":
        return session.get_session_options().get_session_config_entry(_WEBGPU_CAPTURE) == "1"
    return session.get_provider_options()[_PROVIDERS[device]].get("enable_cuda_graph") == "1"


def to_device(array: np.ndarray, session: ort.InferenceSession, device: str) -> ort.OrtValue:
    """A buffer of its own, with the array's contents. On a CPU, it is the array."""
    if device != "webgpu":
        return ort.OrtValue.ortvalue_from_numpy(array, device)
    value = session.create_ortvalue_from_shape_and_type(array.shape, array.dtype, device)
    value.update_inplace(array)
    return value


def to_host(value: ort.OrtValue, like: np.ndarray) -> np.ndarray:
    if value.device_name() != "webgpu":
        return np.array(value.numpy())
    ort.copy_tensors([value], [ort.OrtValue.ortvalue_from_numpy(copy := np.empty_like(like))])
    return copy


def _prepared(options: ort.SessionOptions, weights_folder: Path | None) -> ort.SessionOptions:
    options.log_severity_level = _FATAL_ONLY
    if weights_folder:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(weights_folder)
        )
    return options


@cache
def _webgpu_devices() -> list[ort.OrtEpDevice]:
    with naming_extras():
        import onnxruntime_ep_webgpu as plugin
    if not any(device.ep_name == _PROVIDERS["webgpu"] for device in ort.get_ep_devices()):
        with suppress(Exception):  # it is registered already, and found nothing
            ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    if devices := [device for device in ort.get_ep_devices() if device.ep_name == _PROVIDERS["webgpu"]]:
        return devices[:1]
    raise NgmError("WebGPU finds no GPU: it needs a Vulkan, Direct3D 12 or Metal driver")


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
