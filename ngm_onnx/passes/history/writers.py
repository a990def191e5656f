"""Append rows to the history with the operator that the model uses for its own cache."""

import onnx_ir as ir

from ngm_onnx.decoder.attention import GroupedAttention
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.history.layers import Slot
from ngm_onnx.subgraphs import history


def by_concat(build: Builder, slots: list[Slot], rows: list[ir.Value], has_past: bool) -> list[ir.Value]:
    presents, split = [], {}
    for slot, row in zip(slots, rows, strict=True):
        if row not in split or not has_past:  # each output needs a value of its own
            split[row] = build.call(history.split_heads, row, [0, 0, slot.heads, slot.size])
        presents.append(build.op("Concat", slot.past, split[row], axis=2) if has_past else split[row])
    return presents


def by_scatter(
    build: Builder, slots: list[Slot], rows: list[ir.Value], positions: ir.Value
) -> list[ir.Value]:
    split = by_concat(build, slots, rows, has_past=False)
    return [
        build.call(history.written_at, slot.past, new, positions)
        for slot, new in zip(slots, split, strict=True)
    ]


def by_attention(
    build: Builder, attention: GroupedAttention, slots: list[Slot], rows: list[ir.Value], last: ir.Value
) -> list[ir.Value]:
    """No standard operator both extends a growing cache and writes a shared buffer in place."""
    if attention.takes_padded_chunks:
        raise NgmError("attention with padded chunks (query_seqlens) is not supported")
    presents: list[ir.Value] = []
    for at in range(0, len(slots), 2):
        key, value = slots[at : at + 2]
        unread = build.add(
            node := attention.writer(rows[at : at + 2], [key.past, value.past], key.heads, last)
        )
        unread.dtype, unread.shape = (
            key.dtype,
            ir.Shape([None, None, key.heads * key.size]),
        )  # for `row_shape`
        presents += node.outputs[1:]
    return presents
