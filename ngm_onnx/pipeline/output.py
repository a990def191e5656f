"""Write a transformed model as a complete folder."""

import json
from pathlib import Path

import onnx_ir as ir

from ngm_onnx.decoder.belongings import companion_graphs, side_files
from ngm_onnx.decoder.config import with_more_layers
from ngm_onnx.decoder.files import MAX_GRAPH_BYTES, ModelFiles
from ngm_onnx.decoder.finder import well_formed
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import new_folder
from ngm_onnx.pipeline.copying import bytes_on_disk, copy
from ngm_onnx.progress import progress

_ROOM_FOR_NODES = 2**24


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
    if inline > MAX_GRAPH_BYTES - _ROOM_FOR_NODES:
        raise NgmError("the graph would pass ONNX's 2 GB limit; use external weights or a smaller corpus")
    size = inline + sum(map(bytes_on_disk, copies))
    with new_folder(
        output, "model", force=force, sources=[source.graph, *copies, *inputs], size=size
    ) as staged:
        with progress("copying", total=size - inline, unit="B") as bar:
            for path in copies:
                copy(path, staged / path.relative_to(source.folder), bar.update)
        for name, config in configs.items():
            (staged / name).write_text(json.dumps(config, indent=2) + "\n")
        graph = staged / source.graph.relative_to(source.folder)
        graph.parent.mkdir(exist_ok=True)
        with well_formed():
            ir.save(model, graph, format="protobuf")
    return copied, left_out
