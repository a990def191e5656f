"""Write a transformed model as a complete folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from ngm_onnx.decoder.belongings import companion_graphs, side_files
from ngm_onnx.decoder.config import with_more_layers
from ngm_onnx.decoder.files import MAX_GRAPH_BYTES, ModelFiles
from ngm_onnx.decoder.finder import well_formed
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import new_folder
from ngm_onnx.pipeline.copying import bytes_on_disk, copy
from ngm_onnx.pipeline.data_files import plan_data_files, tell_transformers_js, write_data_files
from ngm_onnx.progress import progress

_ROOM_FOR_NODES = 2**24


class Written(NamedTuple):
    copied: list[str]
    left_out: list[str]
    """The files beside the source that were not copied."""
    tables: Path | None


def write_folder(
    model: ir.Model,
    source: ModelFiles,
    output: Path,
    more_layers: int,
    documents: dict[str, Any],
    *,
    force: bool,
    inputs: list[Path],
    removed: list[ir.ExternalTensor],
) -> Written:
    """`documents` are further JSON files to write, by name. `removed` tensors must not reach the output."""
    configs = with_more_layers(source, more_layers) if more_layers else {}
    weights = source.data_files(model)
    copies, planned = {*weights, *side_files(source)}, plan_data_files(model, source.graph, weights)
    if planned and source.folder / "config.json" in copies:
        config = configs.setdefault("config.json", source.config("config.json"))
        tell_transformers_js(config, source.graph, [*(path.name for path in weights), *planned])
    if any(value.name == "inputs_embeds" for value in model.graph.inputs):
        copies |= companion_graphs(source)
    neighbours = {*source.folder.glob("[!.]*"), *source.graph.parent.glob("[!.]*")} - copies - {source.graph}
    written = {*planned, *documents}
    left_out = sorted(path.name for path in neighbours if path.is_file() and path.name not in written)
    copied = sorted(path.relative_to(source.folder).as_posix() for path in copies)
    for path in copies:
        source.check_link(path)
    copies -= {source.folder / name for name in configs}
    inline = sum(
        tensor.nbytes
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None and not isinstance(tensor, ir.ExternalTensor)
    )
    if not planned and inline > MAX_GRAPH_BYTES - _ROOM_FOR_NODES:
        raise NgmError("the graph would pass ONNX's 2 GB limit; save the model with external weights")
    size = inline + sum(map(bytes_on_disk, copies))
    with new_folder(
        output, "model", force=force, sources=[source.graph, *copies, *inputs], size=size
    ) as staged:
        with progress("copying", total=size - inline, unit="B") as bar:
            for path in copies:
                copy(path, staged / path.relative_to(source.folder), bar.update)
        for tensor in removed:  # another tool may have saved them in one file with the weights
            if (shared := source.graph.parent / tensor.location) in copies:
                with (staged / shared.relative_to(source.folder)).open("r+b") as file:
                    file.seek(tensor.offset or 0)
                    file.write(bytes(tensor.nbytes))
        for name, config in (configs | documents).items():
            (staged / name).write_text(json.dumps(config, indent=2) + "\n")
        graph = staged / source.graph.relative_to(source.folder)
        graph.parent.mkdir(exist_ok=True)
        write_data_files(planned, graph.parent)
        with well_formed():
            ir.save(model, graph, format="protobuf")
    tables = output / graph.relative_to(staged).with_name([*planned][-1]) if planned else None
    return Written(copied, left_out, tables)
