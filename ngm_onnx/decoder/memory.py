"""The traces that a transform leaves in a model: its record, its names, and the way back to the base."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from ngm_onnx.errors import NgmError

FORMAT = 2
METADATA_KEY = "ngm_onnx"

PREFIX = "ngm_onnx/"
"""Starts the name of each node and inner value that we add."""
HOOK = PREFIX + "hook/"
"""Starts the name of each node whose output stands in for its first input, a value of the base model."""


@dataclass
class Memory:
    """What was added to a model. Stored as JSON in its `metadata_props`."""

    num_layers: int
    """The true count; the configs state this plus `history_layers`."""
    history_layers: int = 0
    ngm: dict[str, Any] | None = None
    corpus: dict[str, Any] | None = None
    passes: list[str] = field(default_factory=list)
    """The class names of the user's own passes."""
    format: int = FORMAT

    def store(self, model: ir.Model) -> None:
        model.metadata_props[METADATA_KEY] = json.dumps(asdict(self))

    @classmethod
    def of(cls, model: ir.Model) -> "Memory | None":
        if METADATA_KEY not in model.metadata_props:
            return None
        try:
            stored = json.loads(model.metadata_props[METADATA_KEY])
            if stored["format"] > FORMAT:
                raise NgmError(f"the model's memory has format {stored['format']}; upgrade ngm_onnx")
            return cls(**stored)
        except (KeyError, TypeError, ValueError) as error:
            raise NgmError(f"the model's {METADATA_KEY} metadata is damaged: {error!r}") from error


def has_memory(model: ir.Model) -> bool:
    """Other tools drop metadata, so the names count too."""
    return METADATA_KEY in model.metadata_props or any(map(_is_ours, model.graph.all_nodes()))


def hooks(graph: ir.Graph) -> list[ir.Node]:
    """In the order of the graph. A layer's is an Add of the term, and is named HOOK + "layer.3/..."."""
    return [node for node in graph if str(node.name).startswith(HOOK)]


def remove_memory(model: ir.Model) -> None:
    """Turn a transformed model back into its base, in place."""
    for graph in list(model.graphs()):
        for hook in reversed(hooks(graph)):
            original, changed = hook.inputs[0], hook.outputs[0]
            assert original is not None
            if changed.is_graph_output():
                name, changed.name = changed.name, hook.name
                original.name = name
            changed.replace_all_uses_with(original, replace_graph_outputs=True)
        history = [value for value in graph.outputs if _is_ours(value.producer())]
        for value in history:
            graph.outputs.remove(value)
        if history and graph is not model.graph:
            switch = model.graph.outputs[0].producer()
            assert switch is not None
            for value in switch.outputs[len(graph.outputs) :]:
                model.graph.outputs.remove(value)
            switch.resize_outputs(len(graph.outputs))
    ours = [node for node in model.graph.all_nodes() if _is_ours(node)]
    read = {value for node in ours for value in node.inputs if value is not None}
    for graph in list(model.graphs()):
        try:
            graph.remove([node for node in ours if node.graph is graph], safe=True)
        except ValueError as error:
            raise NgmError(
                "another tool has rewritten the memory, so its base cannot be recovered"
            ) from error
    for value in read:
        if not value.uses() and value.is_graph_input() and str(value.name).startswith("past"):
            model.graph.inputs.remove(value)
        elif not value.uses() and value.is_initializer():
            del model.graph.initializers[str(value.name)]
    model.metadata_props.pop(METADATA_KEY, None)


def _is_ours(node: ir.Node | None) -> bool:
    return node is not None and str(node.name).startswith(PREFIX)
