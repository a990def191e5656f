"""Merged exports, which hold two decoders, with and without a past, as the branches of one `If`.

To all other modules, a model has one or more *bodies*: the graphs that hold a whole decoder.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir


def bodies(graph: ir.Graph) -> list[ir.Graph]:
    if switch := _switch(graph):
        return [switch.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
    return [graph]


def nodes(graph: ir.Graph) -> list[ir.Node]:
    """Those of the graph itself and of its bodies."""
    return [node for part in dict.fromkeys([graph, *bodies(graph)]) for node in part]


def output_in(body: ir.Graph, output: ir.Value) -> ir.Value:
    """The value of a body that becomes one of the model's outputs."""
    return output if output.graph is body else body.outputs[output.index() or 0]


def add_output(graph: ir.Graph, values: Sequence[ir.Value], like: ir.Value) -> None:
    """Output a value of each body, under the name, type and shape of `like`."""
    for body, output in zip(bodies(graph), values, strict=True):
        output.type, output.shape = like.type, like.shape
        body.outputs.append(output)
    if switch := _switch(graph):
        switch.resize_outputs(len(switch.outputs) + 1)
        graph.outputs.append(output := switch.outputs[-1])
    output.name, output.type, output.shape = like.name, like.type, like.shape


def remove_outputs(graph: ir.Graph, was_added: Callable[[ir.Value], bool]) -> None:
    """Undo `add_output`. `was_added` is asked of the bodies' values."""
    for body in bodies(graph):
        for output in list(filter(was_added, body.outputs)):
            body.outputs.remove(output)
    if switch := _switch(graph):
        for output in switch.outputs[len(body.outputs) :]:
            graph.outputs.remove(output)
        switch.resize_outputs(len(body.outputs))


def _switch(graph: ir.Graph) -> ir.Node | None:
    node = next((value.producer() for value in graph.outputs if value.name == "logits"), None)
    return node if node is not None and node.op_type == "If" else None
