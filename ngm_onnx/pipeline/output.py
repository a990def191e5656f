"""Fill the output folder: each transformed graph with its weights, and then all else that belongs."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ngm_onnx.decoder.belongings import companion_graphs, side_files
from ngm_onnx.decoder.config import with_more_layers
from ngm_onnx.decoder.files import MAX_GRAPH_BYTES, ModelFiles
from ngm_onnx.decoder.finder import well_formed
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.errors import NgmError
from ngm_onnx.pipeline.copying import bytes_on_disk, copy
from ngm_onnx.pipeline.data_files import plan_data_files, tell_transformers_js, write_data_files
from ngm_onnx.progress import progress

_ROOM_FOR_NODES = 2**24


class Output:
    """Each file gets the place that it has in the source's folder."""

    def __init__(self, source: ModelFiles, interface: Interface, more_layers: int, staged: Path) -> None:
        self._source, self._staged = source, staged
        self._configs = with_more_layers(source, more_layers) if more_layers else {}
        self._others = side_files(source)
        self.unreadable: dict[str, str] = {}
        """Encoders in other precisions that are left out, and why."""
        has_encoder, takes_embeddings = bool(interface.encoded), interface.takes_embeddings
        for other in companion_graphs(source, has_encoder=has_encoder, takes_embeddings=takes_embeddings):
            try:
                self._others |= {other.graph, *other.data_files(other.load())}
            except NgmError as error:
                if other not in source.encoders()[1:]:
                    raise
                self.unreadable[other.graph.name] = str(error)
        self._copied: set[Path] = set()
        self._new_data: dict[str, list[str]] = {}
        for path in self._others:
            source.check_link(path)

    def add_graph(self, files: ModelFiles, model: ir.Model, removed: list[ir.ExternalTensor]) -> Path | None:
        """`removed` tensors must not reach the output. Returns any tables' file, within the folder."""
        weights, graph = files.data_files(model), self._place(files.graph)
        planned = plan_data_files(model, files.graph, weights)
        tensors = (value.const_value for value in model.graph.initializers.values())
        inline = sum(t.nbytes for t in tensors if t is not None and not isinstance(t, ir.ExternalTensor))
        if not planned and inline > MAX_GRAPH_BYTES - _ROOM_FOR_NODES:
            raise NgmError("the graph would pass ONNX's 2 GB limit; save the model with external weights")
        self._copy(weights, and_room_for=inline)
        for tensor in removed:  # another tool may have saved them in one file with the weights
            if (shared := files.graph.parent / tensor.location) in weights:
                with self._place(shared).open("r+b") as file:
                    file.seek(tensor.offset or 0)
                    file.write(bytes(tensor.nbytes))
        graph.parent.mkdir(parents=True, exist_ok=True)
        write_data_files(planned, graph.parent)
        with well_formed():
            ir.save(model, graph, format="protobuf")
        if not planned:
            return None
        self._new_data[graph.name] = [*(path.name for path in weights), *planned]
        return graph.with_name([*planned][-1]).relative_to(self._staged)

    def finish(self, documents: dict[str, Any]) -> None:
        """`documents` are further JSON files to write, by name."""
        self._copy(self._others)
        if self._new_data and self._source.folder / "config.json" in self._others:
            config = self._configs.setdefault("config.json", self._source.config("config.json"))
            graphs = sorted(path.name for path in self._place(self._source.graph).parent.glob("*.onnx"))
            tell_transformers_js(config, self._new_data, graphs)
        for name, content in (self._configs | documents).items():
            (self._staged / name).write_text(json.dumps(content, indent=2) + "\n")

    @property
    def copied(self) -> list[str]:
        return sorted(path.relative_to(self._source.folder).as_posix() for path in self._copied)

    @property
    def left_out(self) -> list[str]:
        """The files beside the source's graph and configs that have no place in the output."""
        beside = {*self._source.folder.glob("[!.]*"), *self._source.graph.parent.glob("[!.]*")}
        return sorted(path.name for path in beside if path.is_file() and not self._place(path).exists())

    def _place(self, path: Path) -> Path:
        return self._staged / path.relative_to(self._source.folder)

    def _copy(self, paths: Iterable[Path], and_room_for: int = 0) -> None:
        new = sorted(set(paths) - self._copied)
        size, free = sum(map(bytes_on_disk, new)), shutil.disk_usage(self._staged).free
        if (needed := size + and_room_for) > free:
            raise NgmError(f"not enough disk space: {needed / 1e6:,.0f} MB needed, {free / 1e6:,.0f} MB free")
        with progress("copying", total=size, unit="B") as bar:
            for path in new:
                copy(path, self._place(path), bar.update)
        self._copied.update(new)
