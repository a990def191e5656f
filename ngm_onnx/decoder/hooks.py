"""Hooks: the nodes at which a memory enters the base model, and so the way back to that base.

A hook's output stands in for its first input, a value of the base model. Its name says where it sits.
"""

import re
from collections import defaultdict

import onnx_ir as ir

from ngm_onnx.decoder import branches, flow
from ngm_onnx.decoder.memory import METADATA_KEY, PREFIX, STRENGTH, is_ours
from ngm_onnx.errors import NgmError

Place = int | None
"""A layer's output, where the hook is an Add of the term; or LOGITS."""
LOGITS = None

_NAME = re.compile(PREFIX + r"hook/(?:layer\.(\d+)|logits)/")


def label(place: Place) -> str:
    return "logits" if place is LOGITS else f"layer.{place}"


def name_prefix(place: Place) -> str:
    return f"{PREFIX}hook/{label(place)}"


def hooks_in(body: ir.Graph) -> dict[Place, list[ir.Node]]:
    """Where several passes hook one place, each hook takes the output of the one before."""
    chains: dict[Place, list[ir.Node]] = defaultdict(list)
    for node in body:
        if name := _NAME.match(str(node.name)):
            chains[int(name[1]) if name[1] else LOGITS].append(node)
    return dict(chains)


def base_logits(body: ir.Graph, logits: ir.Value) -> ir.Value:
    """A body's logits before any pass changed them."""
    chain = hooks_in(body).get(LOGITS)
    return flow.operand(chain[0], 0) if chain else logits


def remove_memory(model: ir.Model) -> None:
    """Turn a transformed model back into its base, in place."""
    for body in branches.bodies(model.graph):
        for chain in hooks_in(body).values():
            for hook in reversed(chain):
                _bypass(hook)
    branches.remove_outputs(model.graph, lambda value: is_ours(value.producer()))
    ours = list(filter(is_ours, model.graph.all_nodes()))
    read = {value for node in ours for value in node.inputs if value is not None}
    for graph in list(model.graphs()):
        try:
            graph.remove([node for node in ours if node.graph is graph], safe=True)
        except ValueError as error:
            raise NgmError(
                "another tool has rewritten the memory, so its base cannot be recovered"
            ) from error
    for value in (value for value in read if not value.uses()):
        if value.is_graph_input() and str(value.name).startswith(("past", STRENGTH)):
            model.graph.inputs.remove(value)
        if value.is_initializer():
            del model.graph.initializers[str(value.name)]
    model.metadata_props.pop(METADATA_KEY, None)


def _bypass(hook: ir.Node) -> None:
    original, changed = flow.operand(hook, 0), hook.outputs[0]
    if changed.is_graph_output():
        name, changed.name = changed.name, hook.name
        original.name = name
    changed.replace_all_uses_with(original, replace_graph_outputs=True)
