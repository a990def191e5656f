"""Edit a loaded graph so that it computes logits only at the positions that the caller will read."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from ngm_onnx.decoder import branches, flow, hooks
from ngm_onnx.decoder.head import find_head, head_input
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.passes.builder import MIN_OPSET, Builder
from ngm_onnx.passes.positions import cut_sources, sources_of

POSITIONS = "ngm_onnx_positions"
"""The new input: [batch, kept] numbers of tokens, counted through all rows of the step."""


class _Ending(NamedTuple):
    """How a decoder ends: its head, the base model's logits, and what the passes made of those."""

    head: ir.Node
    base_logits: ir.Value
    logits: ir.Value


def select_positions(model: ir.Model, interface: Interface) -> bool:
    """Returns False, and changes nothing, unless all that comes after the head is known to follow."""
    bodies = branches.bodies(model.graph)
    endings = [_ending(body, branches.output_in(body, interface.logits)) for body in bodies]
    if None in endings or model.opset_imports[""] < MIN_OPSET:
        return False
    positions = ir.val(POSITIONS, ir.DataType.INT64, ["ngm_onnx_batch", "ngm_onnx_kept"])
    model.graph.inputs.append(positions)
    for body, ending in zip(bodies, filter(None, endings), strict=True):
        _cut(Builder(model, body), interface, ending, positions)
    interface.logits.shape = None
    return True


def _cut(build: Builder, interface: Interface, ending: _Ending, positions: ir.Value) -> None:
    def cut(value: ir.Value) -> ir.Value:
        return build.op("Gather", build.op("Flatten", value, axis=2), positions)

    hidden = head_input(ending.head, interface.gives_one_position)
    ending.head.replace_input_with(0, cut(hidden))
    cut_sources(build, ending.logits, ending.base_logits, cut)
    for value in flow.downstream(build.graph, [positions]) - {positions}:
        value.shape = None  # ONNX Runtime plans its memory by the symbols in shapes


def _ending(body: ir.Graph, logits: ir.Value) -> _Ending | None:
    base = hooks.base_logits(body, logits)
    if (node := find_head(base)) is None:
        return None
    # Dynamic int8 multiplies the product by one scale for the whole step.
    after_the_head = flow.behind(
        [base],
        stop=lambda value: value.producer() is node or flow.operators([value]) == {"DynamicQuantizeLinear"},
    )
    if _has_input(after_the_head) or _has_input(sources_of(logits, base)):
        return None
    return _Ending(node, base, logits)


def _has_input(values: Iterable[ir.Value]) -> bool:
    return any(value.is_graph_input() and not value.is_initializer() for value in values)
