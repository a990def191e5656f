"""The embedding: the lookup that `input_ids` reaches, or the `inputs_embeds` input."""

from dataclasses import dataclass

import onnx_ir as ir

from ngm_onnx.decoder import flow, quantised
from ngm_onnx.decoder.attention import ATTENTION_OPS
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.errors import NoPlaceForNgm


@dataclass(frozen=True)
class Embedding:
    """Where the stream starts, and how to look up other ids in the same table."""

    outputs: tuple[ir.Value, ...]
    width: int
    dtype: ir.DataType
    """Of the rows, once dequantised."""
    nodes: tuple[ir.Node, ...] = ()
    """The lookup, then its dequantisation if that is a node of its own. None for `inputs_embeds`."""
    table: ir.Value | None = None

    def lookup(self, ids: ir.Value) -> list[ir.Node]:
        """New nodes, the last of which gives the table's rows for `ids`."""
        first, *rest = self.nodes
        if first.op_type == "EmbedLayerNormalization":
            return [ir.node("Gather", [self.table, ids])]
        copies = [flow.copy(first, [self.table, ids, *first.inputs[2:]])]
        for node in rest:
            copies.append(flow.copy(node, [copies[-1].outputs[0], *node.inputs[1:]]))
        return copies

    def __str__(self) -> str:
        if self.table is None:
            return "the inputs_embeds input"
        return f"{' and '.join(node.op_type for node in self.nodes)} of {self.table.name}"


def find_embedding(interface: Interface, body: list[ir.Node]) -> Embedding:
    if interface.takes_embeddings:
        embeds = interface.tokens
        return Embedding((embeds,), _known(flow.static_dim(embeds, -1)), flow.dtype_of(embeds))
    computed = flow.downstream(body, interface.inputs.values())
    lookups = [
        (node, table)
        for node in body
        if (table := _table_read(node, interface.tokens)) is not None and table not in computed
    ]
    if len(lookups) > 1:  # the others are embeddings for each layer, which join later
        attention = (node for node in body if quantised.operator(node) in ATTENTION_OPS | {"Softmax"})
        needed = flow.upstream(next(attention, body[-1]).outputs[0])
        lookups = [(node, table) for node, table in lookups if node.outputs[0] in needed]
    if len(lookups) != 1:
        raise NoPlaceForNgm(f"expected one embedding lookup of input_ids, found {len(lookups)}")
    node, table = lookups[0]
    nodes = (node, *_dequantisation(node, table, body))
    if len(nodes) > 1:
        table = flow.origin(table, {"DequantizeLinear"})
    dtype = flow.dtype_of(nodes[-1].outputs[0])
    return Embedding(tuple(node.outputs), _width(node, table), dtype, nodes, table)


def _dequantisation(lookup: ir.Node, table: ir.Value, body: list[ir.Node]) -> list[ir.Node]:
    """The node, if any, that turns stored rows into floats: before the lookup in QDQ, and else after it."""
    if (maker := table.producer()) and _dequantises_by_one_scale(maker):
        return [maker]
    if flow.dtype_of(lookup.outputs[0]).is_floating_point():
        return []
    # ONNX Runtime's optimiser gives each reader a dequantisation of its own.
    readers = (node for node in body if node.inputs[:1] == (lookup.outputs[0],))
    if reader := next(filter(_dequantises_by_one_scale, readers), None):
        return [reader]
    raise NoPlaceForNgm("the embedding table is quantised in a way that is not supported")


def _dequantises_by_one_scale(node: ir.Node) -> bool:
    return node.op_type == "DequantizeLinear" and flow.shape_of(flow.operand(node, 1)) in ([], [1])


def _table_read(node: ir.Node, ids: ir.Value) -> ir.Value | None:
    """The table in which `node` looks up the ids, if it does."""
    if node.op_type == "EmbedLayerNormalization":
        index, table = flow.operand(node, 0), flow.operand(node, 2)
    elif node.op_type in ("Gather", "GatherBlockQuantized") and not node.attributes.get_int("axis"):
        table, index = flow.operand(node, 0), flow.operand(node, 1)
    else:
        return None
    return table if flow.origin(index, flow.COPIES | flow.RESHAPES) is ids else None


def _width(lookup: ir.Node, table: ir.Value) -> int:
    if stated := flow.static_dim(lookup.outputs[0], -1):
        return stated
    packed = lookup.op_type == "GatherBlockQuantized" and table.dtype == ir.DataType.UINT8
    per_byte = 8 // lookup.attributes.get_int("bits", 4) if packed else 1
    stored = flow.origin(table, flow.COPIES | {"DequantizeLinear"})
    if (producer := stored.producer()) and producer.op_type == "Transpose":
        return _known(flow.static_dim(flow.origin(flow.operand(producer, 0)), 0))
    return _known(flow.static_dim(stored, -1)) * per_byte


def _known(width: int | None) -> int:
    if not width:
        raise NoPlaceForNgm("the graph does not state the width of the embedding")
    return width
