"""Where a step's tokens, and those before them, lie in the cache."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.passes.builder import Builder
from ngm_onnx.subgraphs import history

_FP32 = ir.DataType.FLOAT


class Places(NamedTuple):
    build: Builder
    ordinal: ir.Value
    """Of each new token."""
    of_ordinal: ir.Value | None = None
    """Each ordinal's position. A cache with no gaps needs none, since the two are the same."""

    def positions(self, back: np.ndarray) -> ir.Value:
        """[batch, position, len(back)]: where the tokens lie that are so far back from each new one."""
        ordinals = self.build.call(history.earlier, self.ordinal, back)
        if self.of_ordinal is None:
            return ordinals
        return self.build.call(history.positions_of, ordinals, self.of_ordinal)


class Step(NamedTuple):
    """In a cache with no gaps."""

    start: ir.Value
    offset: ir.Value
    newest: ir.Value

    @classmethod
    def ending_at(cls, build: Builder, ones: ir.Value, last: ir.Value) -> "Step":
        return cls(*build.call(history.place_by_length, ones, last))

    def places(self, build: Builder) -> Places:
        return Places(build, build.op("Add", self.start, self.offset))


def by_mask(build: Builder, ones: ir.Value, mask: ir.Value, written_at: ir.Value | None) -> Places:
    """The cache keeps its padding, wherever the mask puts it. By default the step is at its end."""
    count, of_ordinal = build.call(history.ordinals, _float_mask(build, mask))
    if written_at is None:
        return Places(build, build.call(history.ordinals_at_the_end, count, ones), of_ordinal)
    return Places(build, build.call(history.ordinals_at, count, written_at), of_ordinal)


def as_told(build: Builder, ones: ir.Value, told: ir.Value) -> ir.Value:
    """`told` has an entry for each row, for each token, or for both."""
    shape = {"write_indices": [-1, 1], "position_ids": [0, -1]}.get(str(told.name), [1, -1])
    return build.call(history.place_as_told, ones, build.op("Reshape", told, shape))


def _float_mask(build: Builder, mask: ir.Value) -> ir.Value:
    """By a lookup, since not every device can cast from int64."""
    if flow.dtype_of(mask) == ir.DataType.INT64:
        return build.op("Gather", [0.0, 1.0], mask)
    return build.cast(mask, mask.dtype, _FP32)


def ones_along(build: Builder, floats: ir.Value, other_axes: list[int]) -> ir.Value:
    """fp32 ones of shape [batch, position], for a tensor that has those two axes and others."""
    count = len(other_axes)
    first = build.op("Squeeze", build.op("Slice", floats, [0] * count, [1] * count, other_axes), other_axes)
    return build.op("Clip", build.op("Cast", first, to=_FP32), 1.0, 1.0)
