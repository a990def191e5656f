"""The same steps in OpenVINO, on the CPU and in fp32, as a second opinion on ONNX Runtime."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ngm_onnx.errors import NgmError, naming_extras
from ngm_onnx.runtime.on_host import OnHost, Padded
from ngm_onnx.runtime.providers import resolve_weights
from ngm_onnx.runtime.runner import Runner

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
    def infer(self, names: list[str], feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        used = {name for port in self.session.inputs for name in port.names}
        try:
            results = self.session({name: array for name, array in feeds.items() if name in used})
        except RuntimeError as error:
            raise NgmError(f"OpenVINO failed to run the model: {_cause(error)}") from error
        return [results[name] for name in names]

    def _decoding(self, capacity: int, batch: int, outputs: Sequence[str]) -> OnHost:
        return (Padded if self.fixed else OnHost)(self, capacity, batch, outputs)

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


def _cause(error: RuntimeError) -> str:
    """OpenVINO's messages start with the places in its source that they passed through."""
    lines = [line.strip("- ") for line in str(error).splitlines() if line.strip() and "src/" not in line]
    return " ".join(lines)[:200]
