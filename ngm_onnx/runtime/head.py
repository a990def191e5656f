"""Edit a loaded graph so that it computes logits only at the positions that the caller will read."""

import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import CORPUS_CONTEXT

POSITIONS = "ngm_onnx_positions"
"""The new input: [batch, kept, 1] indices into the step's tokens."""

_HEADS = frozenset(
    {"DynamicQuantizeMatMul", "MatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"}
)
_AFTER_THE_HEAD = flow.COPIES | {"Add", "Div", "Mul", "ScatterElements", "Tanh"}
_KEEP_THE_LAST = frozenset({"Gather", "Slice", "Unsqueeze"})


def select_positions(interface: Interface) -> bool:
    """Returns False, and changes nothing, if the head is no plain matrix product."""
    heads = [_head(interface.output_in(body, interface.logits)) for body in interface.bodies()]
    if None in heads:
        return False
    last_only = flow.static_dim(interface.logits, 1) == 1
    positions = ir.val(POSITIONS, ir.DataType.INT64, ["ngm_onnx_batch", "ngm_onnx_kept", 1])
    interface.graph.inputs.append(positions)
    for number, (body, head) in enumerate(zip(interface.bodies(), filter(None, heads), strict=True)):
        hidden = flow.origin(flow.operand(head, 0), _KEEP_THE_LAST if last_only else ())
        cuts = {hidden: [(head, 0)]}
        for node in body:
            if str(node.outputs[0].name).startswith(CORPUS_CONTEXT):
                cuts[node.outputs[0]] = list(node.outputs[0].uses())
        for index, (value, readers) in enumerate(cuts.items()):
            name, producer = f"{POSITIONS}.{number}.{index}", value.producer()
            select = ir.node("GatherND", [value, positions], {"batch_dims": 1}, outputs=[ir.val(name)])
            assert producer is not None
            body.insert_after(producer, select)
            for reader, slot in readers:
                reader.replace_input_with(slot, select.outputs[0])
        for value in flow.downstream(body, [positions]):
            if value is not positions:
                value.shape = None  # ONNX Runtime plans its memory by the symbols in shapes
    interface.logits.shape = None
    return True


def _head(logits: ir.Value) -> ir.Node | None:
    node = logits.producer()
    while node is not None and node.op_type in _AFTER_THE_HEAD:
        producers = (value.producer() for value in flow.data_inputs(node))
        node = next((p for p in producers if p is not None and p.op_type != "Constant"), None)
    return node if node is not None and node.op_type in _HEADS else None
