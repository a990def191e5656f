"""How tokens lie in the history's rows.

`rows` gives each slot's [batch, position, heads * size] rows. `read` gives [batch, position, n] windows
from the cache's `presents`, or from the step's own tokens if there are none.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import cycle, islice

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.finder import Decoder
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.history.layers import Slot
from ngm_onnx.passes.history.places import Step, ones_along
from ngm_onnx.subgraphs import history, packing

Positions = Callable[[np.ndarray], ir.Value]

_FP32 = ir.DataType.FLOAT
_UNSTATED_VOCABULARY = 2**20


class Ids:
    """Each id is a cell of digits, at the start of its position's row in the key's first head."""

    def __init__(self, build: Builder, decoder: Decoder, slots: list[Slot], ids: ir.Value) -> None:
        self._build, self._slots, self._ids = build, slots, ids
        self._vocabulary = vocabulary_of(decoder)
        self._size = slots[0].size if slots else history.DIGITS
        self._cell = next(n for n in range(history.DIGITS, self._size + 1) if self._size % n == 0)
        self._places = history.BASE ** np.arange(self._cell).clip(max=history.DIGITS)

    @cached_property
    def new(self) -> ir.Value:
        table = self._build.call(history.digit_table, self._vocabulary, self._places)
        return self._look_up(self._build.op("Cast", table, to=self._slots[0].dtype if self._slots else _FP32))

    def ones(self) -> ir.Value:
        return self._look_up(self._build.op("Expand", np.int32(1), [self._vocabulary, 1]))

    def rows(self) -> list[ir.Value]:
        widths = [slot.heads * slot.size for slot in self._slots]
        rows = {
            n: self._build.op("Gather", self.new, np.arange(n) % self._cell, axis=2)
            for n in dict.fromkeys(widths)
        }
        return [rows[width] for width in widths]

    def read(self, presents: list[ir.Value], positions: Positions, size: int) -> ir.Value:
        build, cells = self._build, self.new
        number = positions(np.arange(size, dtype=np.int32).repeat(self._cell))
        if presents:
            cells = build.op("Reshape", presents[0], [0, -1, self._cell])
            number = build.op("Mul", number, np.int32(self._size // self._cell))
        found = build.call(history.take, cells, number, [0, -1, self._cell])
        return build.call(
            history.from_digits, found, [0, -1, size, self._cell], self._places.astype(np.int32)
        )

    def _look_up(self, table: ir.Value) -> ir.Value:
        return self._build.op("Gather", table, self._ids)


class PackedIds(Ids):
    """Whole ids, one after the other."""

    def packed_rows(self, step: Step) -> tuple[list[ir.Value], ir.Value]:
        """In place of `rows`. Also gives the last row to write."""
        build, key, (start, offset, newest) = self._build, self._slots[0], step
        new = self._look_up(build.op("Range", 0.0, float(self._vocabulary), 1.0))
        begun = build.call(packing.begun, key.past, start, [np.arange(-key.size, 0.0)])
        columns = np.tile(np.arange(key.size, dtype=np.int32), key.heads)
        layout = np.int32(key.size), columns, [0, -1, len(columns)]
        rows, last = build.call(packing.rows, new, begun, start, offset, newest, *layout)
        return [rows, rows], last

    def read(self, presents: list[ir.Value], positions: Positions, size: int) -> ir.Value:
        return self._build.call(
            packing.read, presents[0], positions(np.arange(size, dtype=np.int32)), [0, -1, size]
        )


class Embeddings:
    """Consecutive columns of the embedding in each slot. Past the last one they start again, as filler."""

    def __init__(self, build: Builder, decoder: Decoder, slots: list[Slot], tokens: ir.Value) -> None:
        self._build, self._slots, self._width = build, slots, decoder.hidden_size
        self.new = build.cast(tokens, flow.dtype_of(tokens), slots[0].dtype) if slots else tokens

    def ones(self) -> ir.Value:
        ones = self._build.op("Unsqueeze", ones_along(self._build, self.new, [2]), [2])
        return self._build.op("Cast", ones, to=ir.DataType.INT32)

    def rows(self) -> list[ir.Value]:
        columns = cycle(range(self._width))
        shares = [list(islice(columns, slot.heads * slot.size)) for slot in self._slots]
        return [self._build.op("Gather", self.new, share, axis=2) for share in shares]

    def read(self, presents: list[ir.Value], positions: Positions, size: int) -> ir.Value:
        """In fp32, with a window's embeddings side by side."""
        build, position = self._build, positions(np.arange(size, dtype=np.int32))
        caches = presents or [build.op("Unsqueeze", self.new, [1])]
        shapes = [(slot.heads, 1, slot.size) for slot in self._slots] if presents else [(1, 1, self._width)]
        parts = [
            build.call(history.take_rows, cache, position, np.zeros(shape, np.int32))
            for cache, shape in zip(caches, shapes, strict=True)
        ]
        rows = build.op("Slice", build.op("Concat", *parts, axis=2), [0], [self._width], [2])
        return build.op("Reshape", build.op("Cast", rows, to=_FP32), [0, -1, size * self._width])


def vocabulary_of(decoder: Decoder) -> int:
    """An embedding may have rows, as for images, that the logits lack."""
    sizes = [flow.static_dim(decoder.interface.logits, -1)]
    with suppress(NgmError):
        sizes += [flow.static_dim(table, 0) for table in filter(None, [decoder.bodies[0].embedding.table])]
    return max(filter(None, sizes), default=_UNSTATED_VOCABULARY)
