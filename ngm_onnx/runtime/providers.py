"""Start an ONNX Runtime session on the device that was asked for, or say why not."""

import os
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from ngm_onnx.decoder.files import external_tensors
from ngm_onnx.errors import NgmError, first_line

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_FATAL_ONLY = 4  # errors reach the user as exceptions; the log would say them twice


def open_session(
    model: ir.Model, device: str, options: ort.SessionOptions | None = None
) -> ort.InferenceSession:
    """A session for a model in memory, whose external weights stay where they are."""
    if device not in _PROVIDERS:
        raise NgmError(f"device must be cpu or cuda, not {device!r}")
    if device == "cuda":
        if _PROVIDERS[device] not in ort.get_available_providers():
            raise NgmError(
                "this onnxruntime has no CUDA provider: run pip uninstall onnxruntime, "
                'then pip install ".[gpu]" in the ngm_onnx checkout'
            )
        ort.preload_dlls()
    options = options or ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if folder := resolve_weights(model):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    try:
        session = ort.InferenceSession(
            ir.to_proto(model).SerializeToString(), options, [_PROVIDERS[device]], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise NgmError(f"ONNX Runtime cannot load the model on {device}: {first_line(error)}") from error
    if session.get_providers()[0] != _PROVIDERS[device]:
        raise NgmError("CUDA did not start: it needs an NVIDIA driver, CUDA and cuDNN (the 'gpu' extra)")
    return session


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
