"""The same steps in OpenVINO, on the CPU and in fp32, as a second opinion on ONNX Runtime."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ngm_onnx.errors import NgmError, naming_extras
from ngm_onnx.runtime.providers import resolve_weights
from ngm_onnx.runtime.runner import Decoding, Runner

_CONVERTER = "openvino.tools.ovc"
_EXACT = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}


def import_openvino() -> Any:
    """Without its model converter, whose import sends a usage report over the network."""
    hide = _CONVERTER not in sys.modules
    if hide:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        with naming_extras():
            import openvino
    finally:
        if hide:
            del sys.modules[_CONVERTER]
    return openvino


class OpenVinoRunner(Runner):
    def _decoding(self, capacity: int, batch: int, outputs: Sequence[str]) -> Decoding:
        return _Decoding(self, capacity, batch, outputs)

    def _open(self, model: ir.Model, options: object) -> Any:
        core = import_openvino().Core()
        folder = resolve_weights(model)
        # OpenVINO reads external weights only from beside a graph on disk.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            graph = Path(scratch, "model.onnx")
            if folder:
                ir.save(model, graph, external_data="weights")
            else:
                ir.save(model, graph)
            try:
                return core.compile_model(graph, "CPU", _EXACT)
            except RuntimeError as error:
                raise NgmError(f"OpenVINO cannot load the model: {_cause(error)}") from error


class _Decoding(Decoding):
    def _attach(self, batch: int, capacity: int) -> None:
        self._request = self._runner.session.create_infer_request()
        self._pasts = {tensor.past: tensor.empty(batch) for tensor in self._runner.layout.tensors}

    def _crop(self, length: int) -> None:
        if length < self.length:
            self._pasts = {name: rows[:, :, :length] for name, rows in self._pasts.items()}

    def _run(self, feeds: dict[str, np.ndarray], past: int, total: int) -> Sequence[np.ndarray]:
        tensors = self._runner.layout.tensors
        used = {name for port in self._runner.session.inputs for name in port.names}
        try:
            results = self._request.infer({k: v for k, v in (feeds | self._pasts).items() if k in used})
        except RuntimeError as error:
            raise NgmError(f"OpenVINO failed to run the model: {_cause(error)}") from error
        self._pasts = {tensor.past: results[tensor.present] for tensor in tensors}
        return [results[name] for name in self._names]


def _cause(error: RuntimeError) -> str:
    """OpenVINO's messages start with the places in its source that they passed through."""
    lines = [line.strip("- ") for line in str(error).splitlines() if line.strip() and "src/" not in line]
    return " ".join(lines)[:200]
