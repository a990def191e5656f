"""The head: the product that turns the final state into logits."""

import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.errors import NgmError

_HEADS = frozenset(
    {"DynamicQuantizeMatMul", "MatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"}
)
_AFTER_THE_HEAD = flow.COPIES | {"Add", "Div", "Max", "Mul", "Tanh"}
_KEEP_THE_LAST = frozenset({"Gather", "Slice", "Unsqueeze"})


def find_head(logits: ir.Value) -> ir.Node | None:
    """Of a base model. None if it ends in anything but a matrix product, a bias, a scale and a soft cap."""
    node = logits.producer()
    while node is not None and node.op_type in _AFTER_THE_HEAD:
        producers = (value.producer() for value in flow.data_inputs(node))
        node = next((p for p in producers if p is not None and p.op_type != "Constant"), None)
    return node if node is not None and node.op_type in _HEADS else None


def final_state(logits: ir.Value, last_only: bool) -> ir.Value:
    """[batch, position, width]: what the head of a base model reads, before any quantisation."""
    if (head := find_head(logits)) is None:
        raise NgmError("the model's logits come from no plain matrix product, so its final state is unknown")
    return flow.origin(head_input(head, last_only), {"DynamicQuantizeLinear"})


def head_input(head: ir.Node, last_only: bool) -> ir.Value:
    """At every position, even in a model that hands its head only the last."""
    return flow.origin(flow.operand(head, 0), _KEEP_THE_LAST if last_only else ())
