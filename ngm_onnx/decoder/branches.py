"""Merged exports, which hold two decoders, with and without a past, as the branches of one `If`.

To all other modules, a model has one or more *bodies*: the graphs that hold a whole decoder.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.memory import PREFIX, STRENGTH

SWITCH = "use_cache_branch"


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


def merge(first: ir.Model, later: ir.Model) -> ir.Model:
    """The graphs for the first step and for later ones, as a merged export would hold them. Uses both up."""
    inputs = {value.name: value for value in (*later.graph.inputs, *first.graph.inputs)}
    outer = {name: ir.Value(name=name, type=value.type, shape=value.shape) for name, value in inputs.items()}
    outputs = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in first.graph.outputs]
    graph = ir.Graph([*outer.values()], [], nodes=[], opset_imports=later.opset_imports | first.opset_imports)
    for label, body in (("later", later.graph), ("first", first.graph)):
        _make_branch(body, label, graph, outputs)
    graph.inputs.append(flag := ir.val(SWITCH, ir.DataType.BOOL, [1]))
    graph.append(
        ir.node("If", [flag], {"then_branch": later.graph, "else_branch": first.graph}, outputs=outputs)
    )
    graph.outputs.extend(outputs)
    functions = [*(later.functions | first.functions).values()]
    return ir.Model(
        graph, ir_version=first.ir_version, functions=functions, metadata_props=first.metadata_props
    )


def _make_branch(body: ir.Graph, label: str, outer: ir.Graph, outputs: list[ir.Value]) -> None:
    """Inputs and weights go to the outer graph. What we added is the same in both, and is kept once."""
    known = {value.name: value for value in (*outer.inputs, *outer.initializers.values())}
    inputs, weights = list(body.inputs), list(body.initializers.values())
    body.inputs.clear()
    body.initializers.clear()
    for value in dict.fromkeys([*inputs, *weights]):
        if value not in inputs and not str(value.name).startswith((PREFIX, STRENGTH)):
            value.name = f"{label}/{value.name}"
        if (twin := known.get(value.name, value)) is not value:
            value.replace_all_uses_with(twin)
            twin.const_value = value.const_value
        if value in weights:
            outer.register_initializer(twin)
    own = {value.name: value for value in body.outputs}
    body.outputs.clear()
    for output in outputs:
        if output.name not in own:  # an encoder's cache, which only the first step makes
            nothing = ir.tensor(np.zeros((0,) * 4, flow.dtype_of(output).numpy()))
            body.append(node := ir.node("Constant", [], {"value": nothing}))
            own[output.name] = node.outputs[0]
        value = own[output.name]
        value.name, value.type, value.shape = f"{label}/{output.name}", output.type, None
        body.outputs.append(value)


def _switch(graph: ir.Graph) -> ir.Node | None:
    node = next((value.producer() for value in graph.outputs if value.name == "logits"), None)
    return node if node is not None and node.op_type == "If" else None
