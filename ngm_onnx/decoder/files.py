"""A model on disk: which file is the graph, which files hold its weights, and reading them safely."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ngm_onnx.decoder import branches, naming
from ngm_onnx.decoder.naming import Name
from ngm_onnx.errors import NgmError, refusing
from ngm_onnx.folders import StrPath, read_config

MAX_GRAPH_BYTES = 2**31 - 1
"""Protobuf's limit. External data has none."""

_GENAI = "genai_config.json"
_DEEPEST = 4  # folders, from a graph up to its configs
_ORT_FORMAT = b"ORTM"  # from byte 4 on
_HUB_BLOB = re.compile(r"blobs/[0-9a-f]{2}/[0-9a-f]{32,}")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFiles:
    """A graph, and the folder that holds its configs and tokenizer, and maybe other graphs of the model."""

    graph: Path
    folder: Path

    @classmethod
    def find(cls, model: StrPath, *, any_precision: bool = False) -> "ModelFiles":
        """From an .onnx file or its folder. `any_precision` is for a caller who goes on to all `forms`."""
        path = Path(os.path.abspath(model))  # noqa: PTH100  (resolving would leave a Hub snapshot)
        if not path.exists():
            raise NgmError(f"{model} does not exist")
        graph = _graph_in(path, any_precision) if path.is_dir() else path
        for folder in graph.parents[:_DEEPEST]:
            with suppress(NgmError):  # a config that cannot be read is refused only if it is the model's
                if _named_for_genai(folder, "decoder") == graph:
                    return cls(graph, folder)
        nested = graph.parent.name == "onnx" and not (graph.parent / "config.json").exists()
        has_root = nested and (graph.parent.parent / "config.json").exists()
        return cls(graph, graph.parent.parent if has_root else graph.parent)

    @property
    def name(self) -> Name:
        return Name.of(self.graph)

    def siblings(self) -> list["ModelFiles"]:
        """The other graphs that lie beside this one."""
        return [ModelFiles(path, self.folder) for path in _graphs_in(self.graph.parent) if path != self.graph]

    def forms(self) -> list["ModelFiles"]:
        """The same decoder in other precisions, and split or merged."""
        return [other for other in self.siblings() if other.name.is_form_of(self.name)]

    def partner(self) -> "ModelFiles | None":
        """The other half, if this is one of a decoder's two graphs."""
        return next((other for other in self.siblings() if other.name == self.name.partner), None)

    def encoders(self) -> list["ModelFiles"]:
        """In each precision, and first in this graph's own."""
        if named := _named_for_genai(self.folder, "encoder"):
            return [ModelFiles(named, self.folder)]
        found = (other for other in self.siblings() if other.name.part == naming.ENCODER)
        return sorted(found, key=lambda other: other.name.precision != self.name.precision)

    def load_whole(self) -> ir.Model:
        """As `load`, but a decoder that is split in two comes merged."""
        if (other := self.partner()) is None:
            return self.load()
        first, later = (self, other) if self.name.part == naming.FIRST_STEP else (other, self)
        return branches.merge(first.load(), later.load())

    def config(self, name: str) -> dict[str, Any]:
        return read_config(self.folder, name)

    def load(self) -> ir.Model:
        """Parse the graph. External weights stay on disk, and are checked to be all there."""
        _check_not_pointer(self.graph)
        size = self.graph.stat().st_size
        if size == 0:
            raise NgmError(f"{self.graph} is empty")
        if _start_of(self.graph)[4:8] == _ORT_FORMAT:
            raise NgmError(
                f"{self.graph} is in ORT format, which cannot be edited; transform the .onnx file that it "
                "was made from, then convert the result"
            )
        if size > MAX_GRAPH_BYTES:
            raise NgmError(f"{self.graph} is not an ONNX graph: it is larger than the format's 2 GB limit")
        with refusing(f"{self.graph} is truncated, damaged or not an ONNX model"):
            model = ir.load(self.graph, format="protobuf")
        if len(model.graph) == 0 or not model.graph.outputs or "" not in model.opset_imports:
            raise NgmError(f"{self.graph} is truncated or not an ONNX model: it holds no complete graph")
        read = (value for node in model.graph.all_nodes() for value in node.inputs if value)
        for value in (*read, *model.graph.outputs):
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
        if not (target.is_relative_to(folder) or _is_hub_blob(target, folder)):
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


def _graph_in(folder: Path, any_precision: bool) -> Path:
    if named := _named_for_genai(folder, "decoder"):
        return named
    if not (graphs := _graphs_in(folder) or _graphs_in(folder / "onnx") or sorted(folder.glob("*.ort"))):
        deeper = (path for depth in range(1, _DEEPEST) for path in folder.glob("*/" * depth + "*.onnx"))
        if others := sorted({path.parent.relative_to(folder).as_posix() for path in deeper}):
            raise NgmError(
                f"{folder} holds .onnx files only further down; name one of: {', '.join(others[:8])}"
            )
        raise NgmError(f"{folder} holds no .onnx file; the export verb makes one from PyTorch weights")
    graphs.sort(key=lambda path: Name.of(path).rank)
    decoders = [path for path in graphs if Name.of(path).part in naming.DECODERS]
    if plain := [path for path in decoders if not Name.of(path).precision]:
        return plain[0]
    if decoders and (any_precision or len({Name.of(path).precision for path in decoders}) == 1):
        return decoders[0]
    if len(graphs) > 1:
        raise NgmError(f"{folder} holds several graphs; name one: {', '.join(g.name for g in graphs)}")
    return graphs[0]


def _named_for_genai(folder: Path, part: str) -> Path | None:
    return named_file(folder, dig(read_config(folder, _GENAI), "model", part, "filename"))


def named_file(folder: Path, name: Any) -> Path | None:
    """The file that a config names. A name that leads out of the folder is the exporter's own path."""
    if not isinstance(name, str) or (path := Path(name.replace("\\", "/"))).anchor or ".." in path.parts:
        return None
    return folder / path if os.path.isfile(folder / path) else None  # noqa: PTH113  (Path's can raise)


def _is_hub_blob(target: Path, folder: Path) -> bool:
    """In a Hub cache, the blobs lie in the repository's folder, or in a store that all repositories share."""
    if target.parent.name == "blobs" and folder.is_relative_to(target.parent.parent):
        return True
    caches = (parent.parents[1] for parent in folder.parents if parent.name == "snapshots")
    stored = (target.relative_to(cache) for cache in caches if target.is_relative_to(cache))
    return any(_HUB_BLOB.fullmatch(path.as_posix()) for path in stored)


def dig(config: Any, *keys: str) -> Any:
    """A nested entry of a config, or None."""
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _check_not_pointer(path: Path) -> None:
    if _start_of(path) == _LFS_POINTER:
        raise NgmError(f"{path} is a Git LFS pointer, not the file itself; run git lfs pull")


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        raise NgmError(f"{path} is not a file")
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER))
