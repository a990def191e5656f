"""The embedding: the lookup that `input_ids` reaches, or the `inputs_embeds` input."""

from dataclasses import dataclass

import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.errors import NgmError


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
        copies = [flow.copy(first, [first.inputs[0], ids, *first.inputs[2:]])]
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
    if len(lookups) != 1:
        raise NgmError(f"expected one embedding lookup of input_ids, found {len(lookups)}")
    node, table = lookups[0]
    nodes, outputs = [node], tuple(node.outputs)
    if not flow.dtype_of(node.outputs[0]).is_floating_point():
        # ONNX Runtime's optimiser gives each reader a dequantisation of its own.
        readers = [reader for reader in body if node.outputs[0] in reader.inputs]
        alike = len({(reader.op_type, *reader.inputs) for reader in readers}) == 1
        if not (alike and _dequantises_by_one_scale(readers[0])):
            raise NgmError("the embedding table is quantised in a way that is not supported")
        nodes, outputs = [node, readers[0]], tuple(reader.outputs[0] for reader in readers)
    return Embedding(outputs, _width(node, table), flow.dtype_of(outputs[0]), tuple(nodes), table)


def _dequantises_by_one_scale(node: ir.Node) -> bool:
    return node.op_type == "DequantizeLinear" and flow.rank_of(flow.operand(node, 1)) == 0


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
        raise NgmError("the graph does not state the width of the embedding")
    return width
