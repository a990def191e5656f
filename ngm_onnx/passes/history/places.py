"""Where a step's tokens, and those before them, lie in the cache."""

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.passes.builder import Builder
from ngm_onnx.subgraphs import history

_FP32 = ir.DataType.FLOAT


class ByLength:
    """The cache has no gaps, so a token's position is its ordinal."""

    def __init__(self, build: Builder, ones: ir.Value, last: ir.Value) -> None:
        """`last` is each row's newest position."""
        self._build = build
        self.step = start, offset, _ = build.call(history.place_by_length, ones, last)
        self.ordinal = build.op("Add", start, offset)

    def positions(self, back: np.ndarray) -> ir.Value:
        """[batch, position, len(back)]: where the tokens lie that are so far back from each new one."""
        return self._build.call(history.earlier, self.ordinal, back)


class ByMask:
    """The cache keeps its padding, wherever the mask puts it."""

    def __init__(self, build: Builder, ones: ir.Value, mask: ir.Value) -> None:
        self._build = build
        self.ordinal, self._of_ordinal = build.call(history.place_by_mask, mask, ones)

    def positions(self, back: np.ndarray) -> ir.Value:
        ordinals = self._build.call(history.earlier, self.ordinal, back)
        return self._build.call(history.positions_of, ordinals, self._of_ordinal)


def float_mask(build: Builder, mask: ir.Value) -> ir.Value:
    """By a lookup, since not every device can cast from int64."""
    if flow.dtype_of(mask) == ir.DataType.INT64:
        return build.op("Gather", [0.0, 1.0], mask)
    return build.cast(mask, mask.dtype, _FP32)


def ones_along(build: Builder, floats: ir.Value, other_axes: list[int]) -> ir.Value:
    """fp32 ones of shape [batch, position], for a tensor that has those two axes and others."""
    count = len(other_axes)
    first = build.op("Squeeze", build.op("Slice", floats, [0] * count, [1] * count, other_axes), other_axes)
    return build.op("Clip", build.op("Cast", first, to=_FP32), 1.0, 1.0)
