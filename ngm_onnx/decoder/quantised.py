"""Static quantisation: QDQ rounds between float operators, and a QOperator is all three in one node."""

import re

import onnx_ir as ir

from ngm_onnx.decoder import flow

ROUNDING = frozenset({"QuantizeLinear", "DequantizeLinear"})

_QOPERATOR = "QLinear"
_SIGNS = re.compile("(?i:quant)|Integer|NBits|Bnb4|^Q[A-Z]")
_OPERANDS_OF_QOPERATOR = (
    0,
    3,
)  # each is followed by its scale and its zero point, and last come the output's


def is_quantised(node: ir.Node) -> bool:
    """In any way, also in its weights alone."""
    return _SIGNS.search(node.op_type) is not None


def operator(node: ir.Node) -> str:
    """What it computes: Add for QLinearAdd."""
    return node.op_type.removeprefix(_QOPERATOR)


def operands(node: ir.Node) -> list[ir.Value]:
    """Of a sum or a product."""
    slots = _OPERANDS_OF_QOPERATOR if node.op_type.startswith(_QOPERATOR) else (0, 1)
    return [flow.operand(node, slot) for slot in slots]


def before_rounding(node: ir.Node) -> ir.Value:
    """The output of a sum or a product, in floats. To have one, a QOperator is replaced by its QDQ form."""
    if not node.op_type.startswith(_QOPERATOR):
        return node.outputs[0]
    floats = [ir.node("DequantizeLinear", node.inputs[slot : slot + 3]) for slot in _OPERANDS_OF_QOPERATOR]
    plain = ir.node(operator(node), [part.outputs[0] for part in floats])
    steps = [*floats, plain, ir.node("QuantizeLinear", [plain.outputs[0], *node.inputs[6:]])]
    for number, step in enumerate(steps):
        step.name = step.outputs[0].name = f"{node.outputs[0].name}/{step.op_type}_{number}"
    plain.outputs[0].dtype = flow.dtype_of(flow.operand(node, 1))
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], steps, node.outputs, steps[-1].outputs)
    return plain.outputs[0]
