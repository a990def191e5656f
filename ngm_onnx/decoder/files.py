"""A model on disk: which file is the graph, which files hold its weights, and reading them safely."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ngm_onnx.errors import NgmError, refusing
from ngm_onnx.folders import StrPath, read_config

MAX_GRAPH_BYTES = 2**31 - 1
"""Protobuf's limit. External data has none."""

_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFiles:
    """A graph, and the folder that holds its configs and tokenizer, and maybe other graphs of the model."""

    graph: Path
    folder: Path

    @classmethod
    def find(cls, model: StrPath) -> "ModelFiles":
        """From an .onnx file or its folder."""
        path = Path(os.path.abspath(model))  # noqa: PTH100  (resolving would leave a Hub snapshot)
        if not path.exists():
            raise NgmError(f"{model} does not exist")
        graph = _graph_in(path) if path.is_dir() else path
        nested = graph.parent.name == "onnx" and not (graph.parent / "config.json").exists()
        has_root = nested and (graph.parent.parent / "config.json").exists()
        return cls(graph, graph.parent.parent if has_root else graph.parent)

    def siblings(self) -> list["ModelFiles"]:
        """The other graphs that share this folder."""
        return [ModelFiles(path, self.folder) for path in _graphs_in(self.graph.parent) if path != self.graph]

    def config(self, name: str) -> dict[str, Any]:
        return read_config(self.folder, name)

    def load(self) -> ir.Model:
        """Parse the graph. External weights stay on disk, and are checked to be all there."""
        _check_not_pointer(self.graph)
        size = self.graph.stat().st_size
        if size == 0:
            raise NgmError(f"{self.graph} is empty")
        if size > MAX_GRAPH_BYTES:
            raise NgmError(f"{self.graph} is not an ONNX graph: it is larger than the format's 2 GB limit")
        with refusing(f"{self.graph} is truncated, damaged or not an ONNX model"):
            model = ir.load(self.graph, format="protobuf")
        if len(model.graph) == 0 or not model.graph.outputs or "" not in model.opset_imports:
            raise NgmError(f"{self.graph} is truncated or not an ONNX model: it holds no complete graph")
        for node in model.graph.all_nodes():
            for value in filter(None, node.inputs):
                if not (value.producer() or value.is_initializer() or value.is_graph_input()):
                    raise NgmError(f"{self.graph} is damaged: nothing makes the value {value.name!r}")
        self.data_files(model)
        return model

    def data_files(self, model: ir.Model) -> list[Path]:
        """The files that hold the external weights."""
        needed: dict[str, int] = {}
        for _, tensor in external_tensors(model):
            try:
                end = (tensor.offset or 0) + max(tensor.length or 0, tensor.nbytes)
            except (TypeError, ValueError) as error:
                raise NgmError(f"{self.graph} is damaged: tensor {tensor.name!r} has no size") from error
            needed[str(tensor.location)] = max(end, needed.get(str(tensor.location), 0))
        for location, size in needed.items():
            path = self.graph.parent / location
            if Path(location).anchor or ".." in Path(location).parts or "\0" in location:
                raise NgmError(f"the external data path {location!r} leaves the model's folder")
            self.check_link(path)
            if not path.is_file():
                raise NgmError(f"the weights file {path} is missing")
            _check_not_pointer(path)
            if (actual := path.stat().st_size) < size:
                raise NgmError(f"the weights file {path} is truncated: {actual:,} of {size:,} bytes")
        return sorted({self.graph.parent / location for location in needed})

    def check_link(self, path: Path) -> None:
        """Refuse a link to an unrelated file, which a copy would hand on. The Hub cache's links pass."""
        target, folder = Path(os.path.realpath(path)), self.folder.resolve()
        in_hub_cache = target.parent.name == "blobs" and folder.is_relative_to(target.parent.parent)
        if not (target.is_relative_to(folder) or in_hub_cache):
            raise NgmError(f"{path} is a link that leaves the model's folder, to {target}; copy the file in")


def external_tensors(model: ir.Model) -> Iterator[tuple[ir.Value, ir.ExternalTensor]]:
    """Each initializer and constant whose bytes lie in another file."""
    for graph in (*model.graphs(), *(function.graph for function in model.functions.values())):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                yield value, value.const_value
        for node in graph:
            for attribute in node.attributes.values():
                if isinstance(attribute.value, ir.ExternalTensor):
                    yield node.outputs[0], attribute.value


def _graphs_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix.lower() == ".onnx" and not path.is_dir())


def _graph_in(folder: Path) -> Path:
    graphs = _graphs_in(folder) or _graphs_in(folder / "onnx")
    if not graphs:
        raise NgmError(f"{folder} holds no .onnx file; the export verb makes one from PyTorch weights")
    named = dig(read_config(folder, "genai_config.json"), "model", "decoder", "filename")
    chosen = [graph for name in (named, *_USUAL_NAMES) for graph in graphs if graph.name == name]
    if not chosen and len(graphs) > 1:
        raise NgmError(f"{folder} holds several graphs; name one: {', '.join(g.name for g in graphs)}")
    return (chosen or graphs)[0]


def dig(config: Any, *keys: str) -> Any:
    """A nested entry of a config, or None."""
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _check_not_pointer(path: Path) -> None:
    if not path.is_file():
        raise NgmError(f"{path} is not a file")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise NgmError(f"{path} is a Git LFS pointer, not the file itself; run git lfs pull")
