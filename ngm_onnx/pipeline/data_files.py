"""A corpus's tables go in a data file of their own, so that a new corpus ships no weights."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from ngm_onnx.decoder.memory import PREFIX

_LARGEST_INLINE = 1024  # bytes; a runtime reads small tensors, such as shapes, before it opens any file


def plan_data_files(model: ir.Model, graph: Path, existing: list[Path]) -> dict[str, list[ir.Value]]:
    """The new files' names and contents: any weights that lay in the graph file, and last the tables.

    They are named as transformers.js expects its chunks.
    """
    inline = [
        value
        for value in model.graph.initializers.values()
        if not isinstance(value.const_value, ir.ExternalTensor)
    ]
    tables = [value for value in inline if str(value.name).startswith(PREFIX)]
    if not tables:
        return {}
    weights = [
        v for v in inline if v not in tables and v.const_value and v.const_value.nbytes > _LARGEST_INLINE
    ]
    free = (name for name in _chunk_names(graph, len(existing) + 2) if graph.with_name(name) not in existing)
    return {next(free): values for values in (weights, tables) if values}


def write_data_files(planned: dict[str, list[ir.Value]], folder: Path) -> None:
    for name, values in planned.items():
        tensors = [value.const_value for value in values if value.const_value is not None]
        for value, tensor in zip(
            values, ir.external_data.convert_tensors_to_external(tensors, folder, name), strict=True
        ):
            value.const_value = tensor


def tell_transformers_js(config: dict[str, Any], data: dict[str, list[str]], graphs: list[str]) -> None:
    """In a browser it fetches as many chunks as config.json says, if they have its names.

    `data` has the data files of the graphs that got new ones. One count for all must become one for each.
    """
    for graph, names in data.items():
        if sorted(names) == sorted(_chunk_names(Path(graph), len(names))):
            own = config["transformers.js_config"] = config.get("transformers.js_config") or {}
            stated = own.get("use_external_data_format") or {}
            each = stated if isinstance(stated, dict) else dict.fromkeys(graphs, stated)
            own["use_external_data_format"] = each | {graph: len(names)}


def _chunk_names(graph: Path, count: int) -> list[str]:
    return [f"{graph.name}_data" + (f"_{number}" if number else "") for number in range(count)]
