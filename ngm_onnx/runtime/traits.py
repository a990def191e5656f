"""What a graph shows about the ways in which it may be fed."""

import onnx_ir as ir

from ngm_onnx.decoder import branches, flow
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.runtime.cache import Layout

_INT8_COMPUTE = 4  # an accuracy_level of MatMulNBits


def padding_side(interface: Interface, layout: Layout) -> str | None:
    """left, right, or None where padding would change a row's result."""
    if any(tensor.kind == "opaque" or tensor.window for tensor in layout.tensors) or interface.mask is None:
        return None
    if interface.closes_gaps:
        return "right" if layout.tensors else None
    return "left" if "position_ids" in interface.inputs else None


def rounds_activations(interface: Interface) -> bool:
    """If so, on a CPU, a last-bit difference between two kernels can grow to tenths of a logit."""
    levels = (node.attributes.get_int("accuracy_level") for node in branches.nodes(interface.graph))
    return _INT8_COMPUTE in levels


def mixes_tokens(interface: Interface) -> bool:
    """Whether a token's result depends on what else is in its step.

    It does where activations share one quantisation scale, or the step's end chooses the rotary tables.
    """
    positions = interface.inputs.get("position_ids")
    return any(
        node.op_type.startswith("DynamicQuantize")
        or (node.op_type == "ReduceMax" and flow.origin(flow.operand(node, 0)) is positions)
        or _chooses_rotary_tables(node)
        for node in branches.nodes(interface.graph)
    )


def rotary_switch(graph: ir.Graph) -> int | None:
    """For LongRoPE, the length above which the graph takes its other rotary tables."""
    for node in filter(_chooses_rotary_tables, branches.nodes(graph)):
        comparison = flow.operand(node, 0).producer()
        if comparison is not None and comparison.op_type == "Greater":
            length = ir.convenience.get_const_tensor(flow.operand(comparison, 1))
            return None if length is None else int(length.numpy().item())
    return None


def _chooses_rotary_tables(node: ir.Node) -> bool:
    """An `If` that only picks a cosine table and a sine table."""
    if node.op_type != "If" or len(node.outputs) != 2:
        return False
    return {inner.op_type for inner in node.attributes["then_branch"].as_graph()} <= {"Constant", "Identity"}
