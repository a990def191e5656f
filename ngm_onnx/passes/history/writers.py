"""Append rows to the history with the operator that the model uses for its own cache."""

from dataclasses import dataclass

import onnx_ir as ir

from ngm_onnx.decoder.attention import GroupedAttention
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.history.layers import Slot
from ngm_onnx.subgraphs import history


@dataclass
class ByConcat:
    build: Builder
    has_past: bool
    attention = None

    def write(self, slots: list[Slot], rows: list[ir.Value], _last: ir.Value | None) -> list[ir.Value]:
        presents, split = [], {}
        for slot, row in zip(slots, rows, strict=True):
            if row not in split or not self.has_past:  # each output needs a value of its own
                split[row] = self.build.call(history.split_heads, row, [0, 0, slot.heads, slot.size])
            presents.append(
                self.build.op("Concat", slot.past, split[row], axis=2) if self.has_past else split[row]
            )
        return presents


@dataclass
class ByAttention:
    """No standard operator both extends a growing cache and writes a shared buffer in place."""

    build: Builder
    attention: GroupedAttention

    def write(self, slots: list[Slot], rows: list[ir.Value], last: ir.Value | None) -> list[ir.Value]:
        presents: list[ir.Value] = []
        for at in range(0, len(slots), 2):
            key, value = slots[at : at + 2]
            node = self.attention.writer(
                rows[at : at + 2], [key.past, value.past], key.heads, last or self.attention.last_position
            )
            unread = self.build.add(node)
            unread.dtype, unread.shape = (
                key.dtype,
                ir.Shape([None, None, key.heads * key.size]),
            )  # for `row_shape`
            presents += node.outputs[1:]
        return presents


def writer_for(build: Builder, slots: list[Slot], has_past: bool) -> ByConcat | ByAttention:
    attention = GroupedAttention.of(slots[0].like.writer(build.graph)) if has_past else None
    if attention is None:
        return ByConcat(build, has_past)
    if attention.takes_padded_chunks:
        raise NgmError("attention with padded chunks (query_seqlens) is not supported")
    return ByAttention(build, attention)
