"""Write a transformed model as a complete folder. Weights are copied as files, and never loaded."""

import errno
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from ngm_onnx.decoder.belongings import companion_graphs, side_files
from ngm_onnx.decoder.config import with_more_layers
from ngm_onnx.decoder.files import MAX_GRAPH_BYTES, ModelFiles
from ngm_onnx.decoder.finder import well_formed
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import new_folder
from ngm_onnx.progress import progress

_CHUNK_BYTES = 2**20


def write_folder(
    model: ir.Model, source: ModelFiles, output: Path, *, history_layers: int, force: bool, inputs: list[Path]
) -> tuple[list[str], list[str]]:
    """Returns the names of the files copied, and of those beside them that were left out."""
    configs = with_more_layers(source, history_layers) if history_layers else {}
    copies = {*source.data_files(model), *side_files(source)}
    if any(value.name == "inputs_embeds" for value in model.graph.inputs):
        copies |= companion_graphs(source)
    neighbours = {*source.folder.glob("[!.]*"), *source.graph.parent.glob("[!.]*")} - copies - {source.graph}
    left_out = sorted(path.name for path in neighbours if path.is_file())
    copied = sorted(path.relative_to(source.folder).as_posix() for path in copies)
    for path in copies:
        source.check_link(path)
    copies -= {source.folder / name for name in configs}
    inline = sum(
        tensor.nbytes
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None and not isinstance(tensor, ir.ExternalTensor)
    )
    if inline > MAX_GRAPH_BYTES - 2**24:
        raise NgmError("the graph would pass ONNX's 2 GB limit; use external weights or a smaller corpus")
    size = inline + sum(map(_bytes_on_disk, copies))
    with new_folder(
        output, "model", force=force, sources=[source.graph, *copies, *inputs], size=size
    ) as staged:
        with progress("copying", total=size - inline, unit="B") as bar:
            for path in copies:
                _copy(path, staged / path.relative_to(source.folder), bar.update)
        for name, config in configs.items():
            (staged / name).write_text(json.dumps(config, indent=2) + "\n")
        graph = staged / source.graph.relative_to(source.folder)
        graph.parent.mkdir(exist_ok=True)
        with well_formed():
            ir.save(model, graph, format="protobuf")
    return copied, left_out


def _bytes_on_disk(path: Path) -> int:
    with path.open("rb", buffering=0) as file:
        return sum(end - start for start, end in _extents(file))


def _copy(source: Path, target: Path, advance: Callable[[int], object]) -> None:
    """Not a link: ONNX refuses to read linked weights, at both ends."""
    target.parent.mkdir(parents=True, exist_ok=True)
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    with source.open("rb", buffering=0) as reader, target.open("wb") as writer:
        for start, end in _extents(reader):
            reader.seek(start)
            writer.seek(start)
            while count := reader.readinto(buffer[: end - reader.tell()]):
                advance(writer.write(buffer[:count]))
        writer.truncate(reader.seek(0, os.SEEK_END))


def _extents(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """The stretches of a file that hold data, so that a sparse file stays sparse."""
    size, end = file.seek(0, os.SEEK_END), 0
    if not hasattr(os, "SEEK_DATA"):  # Windows
        yield 0, size
        return
    try:
        while end < size:
            start = file.seek(end, os.SEEK_DATA)
            end = file.seek(start, os.SEEK_HOLE)
            yield start, end
    except OSError as error:
        if error.errno != errno.ENXIO:  # no data from here on
            raise
