"""Write a transformed model as a complete folder. Weights are copied as files, and never loaded."""

import errno
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from ngm_onnx.decoder.config import stated_layer_counts, with_more_layers
from ngm_onnx.decoder.files import MAX_GRAPH_BYTES, ModelFiles, graphs_in
from ngm_onnx.decoder.finder import well_formed
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import new_folder
from ngm_onnx.progress import progress

_SIDE_FILE = re.compile(
    r"((genai|generation|quantization|ort|(\w+_)?(pre)?processor)_)?config\.json|\w+_processor\.json"
    r"|tokenizer[\w.-]*|vocab\.\w+|merges\.txt|(special_tokens_map|added_tokens)\.json|chat_template\.\w+"
    r"|[\w.-]+\.(model|tiktoken)|(configuration|modeling|processing|tokenization)_\w+\.py"
    r"|(licen[cs]e|notice|readme|use_policy)[\w.-]*",
    re.IGNORECASE,
)
_CHUNK_BYTES = 2**20


def write_folder(
    model: ir.Model, source: ModelFiles, output: Path, *, history_layers: int, force: bool, inputs: list[Path]
) -> list[str]:
    """Returns the names of the files left out. Other decoders are, as they would not fit the new configs."""
    configs = with_more_layers(source, history_layers) if history_layers else {}
    copies = {*source.data_files(model), *_side_files(source)}
    if any(value.name == "inputs_embeds" for value in model.graph.inputs):
        for path in set(graphs_in(source.graph.parent)) - {source.graph}:
            copies.update(_companion_files(source, path))
    neighbours = {*source.folder.glob("[!.]*"), *source.graph.parent.glob("[!.]*")} - copies - {source.graph}
    left_out = sorted(path.name for path in neighbours if path.is_file())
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
    return left_out


def _side_files(source: ModelFiles) -> list[Path]:
    """Configs, tokenizer and licence, by their usual names: a user's own files must stay behind."""
    config = source.config("config.json")
    unrelated = (
        [] if "model_type" in config or "config.json" in stated_layer_counts(source) else ["config.json"]
    )
    found = [
        path
        for path in source.folder.iterdir()
        if path.is_file() and _SIDE_FILE.fullmatch(path.name) and path.name not in unrelated
    ]
    return found if any(path.suffix == ".json" for path in found) else []


def _companion_files(source: ModelFiles, path: Path) -> list[Path]:
    """A graph that feeds the decoder (a vision encoder, the token embedding) and its weights."""
    files = ModelFiles(path, source.folder)
    model = files.load()
    is_decoder = any(value.name == "logits" for value in model.graph.outputs)
    return [] if is_decoder else [path, *files.data_files(model)]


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
