"""How tokens lie in the history's rows.

`rows` gives each slot's [batch, position, heads * size] rows, and the last row to write if that is not
the last position. `read` gives the tokens at [batch, position, window] positions.
"""

from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.finder import Decoder
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.history.layers import Slot
from ngm_onnx.passes.history.places import Places
from ngm_onnx.subgraphs import history, packing

_INT64 = ir.DataType.INT64
_ANY_ROW = 2**30


@dataclass
class Ids:
    """One id to a row, as its digits. Only the key's first head is read back."""

    build: Builder
    slots: list[Slot]
    places: Places

    def rows(self) -> tuple[list[ir.Value], ir.Value | None]:
        widths = [slot.heads * slot.size for slot in self.slots]
        digits = {
            n: self.build.call(history.to_digits, self.places.tokens, history.place_values(n))
            for n in set(widths)
        }
        rows = {width: self.build.cast(value, _INT64, self.slots[0].dtype) for width, value in digits.items()}
        return [rows[width] for width in widths], None

    def read(self, presents: list[ir.Value], position: ir.Value) -> ir.Value:
        return self._ids(self.build.call(history.read_first_head, presents[0], position), self.slots[0].size)

    def _ids(self, digits: ir.Value, count: int) -> ir.Value:
        return self.build.call(
            history.from_digits, self.build.op("Cast", digits, to=_INT64), history.place_values(count)
        )


class PackedIds(Ids):
    """Several ids to a row."""

    def rows(self) -> tuple[list[ir.Value], ir.Value | None]:
        build, key, (start, offset, newest) = self.build, self.slots[0], self.places.step
        per_row, columns = key.size // packing.PLACES, np.arange(key.size)
        row, last_row = build.call(packing.first_row, start, newest, per_row)
        begun = build.call(packing.begun_row, key.past, row)
        layout = per_row, columns // packing.PLACES, 256 ** (columns % packing.PLACES)
        head = build.call(packing.rows, self.places.tokens, begun, start, offset, newest, *layout)
        return [build.op("Tile", head, [1, 1, key.heads])] * 2, last_row

    def read(self, presents: list[ir.Value], position: ir.Value) -> ir.Value:
        size, digits = self.slots[0].size, np.arange(history.DIGITS)[:, None]
        strides, sizes = [_ANY_ROW, size, 1], [1, _ANY_ROW, size]  # of the head, the row and the column
        return self._ids(
            self.build.call(packing.read, presents[0], position, digits, strides, sizes), len(digits)
        )


@dataclass
class Embeddings:
    """Consecutive columns of the embedding in each slot. Past the last one they start again, as filler."""

    build: Builder
    slots: list[Slot]
    tokens: ir.Value
    width: int

    def rows(self) -> tuple[list[ir.Value], ir.Value | None]:
        embeddings = self.build.cast(self.tokens, flow.dtype_of(self.tokens), self.slots[0].dtype)
        columns = cycle(range(self.width))
        shares = [list(islice(columns, slot.heads * slot.size)) for slot in self.slots]
        return [self.build.op("Gather", embeddings, share, axis=2) for share in shares], None

    def read(self, presents: list[ir.Value], position: ir.Value) -> ir.Value:
        parts = [
            self.build.call(
                history.read_all_heads, cache, position, [[head, 0] for head in range(slot.heads)]
            )
            for cache, slot in zip(presents, self.slots, strict=True)
        ]
        rows = self.build.op("Slice", self.build.op("Concat", *parts, axis=3), [0], [self.width], [3])
        return self.build.cast(rows, self.slots[0].dtype, flow.dtype_of(self.tokens))


def encoding_for(build: Builder, decoder: Decoder, slots: list[Slot], places: Places) -> Ids | Embeddings:
    if decoder.interface.takes_embeddings:
        return Embeddings(build, slots, places.tokens, decoder.hidden_size)
    # The fp32 kernel exists only for CPUs, where it ignores its window.
    packs = places.attention is not None and slots[0].dtype == ir.DataType.FLOAT
    return (PackedIds if packs else Ids)(build, slots, places)
