"""The history layer: one more cache layer, which holds the tokens themselves.

A step writes its tokens, works out where each one's window lies, and reads the windows back.
A token's *ordinal* is the number of real tokens before it. Its *position* is where it lies in the cache.

An id is stored as a *cell* of P base-256 digits, which fp16 and bf16 hold exactly. N counts cells.
"""

from onnxscript import BOOL, FLOAT, INT32, INT64, script
from onnxscript import opset18 as op

from ngm_onnx.subgraphs import ZERO

BASE, DIGITS = 256, 3
MAX_VOCABULARY = BASE**DIGITS


@script()
def digit_table(vocabulary: INT64, places_P: INT64) -> INT64:
    """Each id's cell, which a runtime works out as it loads. Looking ids up is the one way to get them
    out of int64 on every device."""
    shifted_VP = op.Unsqueeze(op.Range(0, vocabulary, 1), [1]) / places_P
    return shifted_VP - shifted_VP / BASE * BASE


@script()
def from_digits(cells_BSX: FLOAT, shape_BSWP: INT64, places_P: INT32) -> INT32:
    digits_BSWP = op.Cast(op.Reshape(cells_BSX, shape_BSWP), to=INT32.dtype)
    return op.ReduceSum(digits_BSWP * places_P, [3], keepdims=0)


@script()
def place_by_length(ones_BS1: INT32, last_B: INT32) -> tuple[INT32, INT32, INT32]:
    """In a cache with no gaps, whose newest token is at `last`: where the step starts, each token's
    offset from there, and the last offset. Only a first prompt has padding, and it starts at 0."""
    offset_BS1 = op.CumSum(ones_BS1, 1, exclusive=1)
    newest_B11 = op.Gather(offset_BS1, [-1], axis=1)
    return op.Max(op.Reshape(last_B, [-1, 1, 1]) - newest_B11, ZERO), offset_BS1, newest_B11


@script()
def last_of(ones_BT: FLOAT) -> INT32:
    return op.Cast(op.ReduceSum(ones_BT, [1]) - 1.0, to=INT32.dtype)


@script()
def ordinals(mask_BT: FLOAT) -> tuple[FLOAT, FLOAT]:
    """In a cache that keeps its padding: the real tokens up to each position, and each ordinal's position."""
    count_BT = op.CumSum(mask_BT, 1)
    position_BT = op.CumSum(op.Max(mask_BT, 1.0), 1, exclusive=1)
    # Padding goes to entry -1, which is then spare.
    ordinal_BT = op.Cast(count_BT * mask_BT - 1.0, to=INT32.dtype)
    return count_BT, op.ScatterElements(position_BT, ordinal_BT, position_BT, axis=1)


@script()
def ordinals_at_the_end(count_BT: FLOAT, ones_BS1: INT32) -> INT32:
    from_the_end_BS1 = op.CumSum(ones_BS1, 1, exclusive=1) - op.ReduceSum(ones_BS1, [1])
    # Not GatherElements, whose negative indices OpenVINO gets wrong in a batch.
    return op.Cast(op.Gather(count_BT, op.Gather(from_the_end_BS1, 0), axis=1) - 1.0, to=INT32.dtype)


@script()
def ordinals_at(count_BT: FLOAT, position_BS1: INT32) -> INT32:
    return op.Cast(op.GatherElements(op.Unsqueeze(count_BT, [2]), position_BS1, axis=1) - 1.0, to=INT32.dtype)


@script()
def place_as_told(ones_BS1: INT32, told_BX: INT64) -> INT32:
    """In a cache of a fixed size: each new token's position, from where the step starts."""
    start_B11 = op.Unsqueeze(op.Gather(op.Cast(told_BX, to=INT32.dtype), [0], axis=1), [2])
    return start_B11 + op.CumSum(ones_BS1, 1, exclusive=1)


@script()
def written_at(past_BHTD: FLOAT, rows_BHSD: FLOAT, position_BS1: INT32) -> FLOAT:
    position_BHSD = op.Expand(op.Unsqueeze(position_BS1, [1]), op.Shape(rows_BHSD))
    return op.ScatterElements(past_BHTD, position_BHSD, rows_BHSD, axis=2)


@script()
def earlier(ordinal_BS1: INT32, back_W: INT32) -> INT32:
    """Before the first token, that token stands in."""
    return op.Max(ordinal_BS1 - back_W, ZERO)


@script()
def exists(ordinal_BS1: INT32, back_W: INT32) -> BOOL:
    return op.GreaterOrEqual(ordinal_BS1, back_W)


@script()
def positions_of(ordinal_BSW: INT32, position_BT: FLOAT) -> INT32:
    found = op.GatherElements(position_BT, op.Reshape(ordinal_BSW, [0, -1]), axis=1)
    return op.Reshape(op.Cast(found, to=INT32.dtype), op.Shape(ordinal_BSW))


@script()
def take(cells_BNP: FLOAT, cell_BSX: INT32, shape_BNP: INT64) -> FLOAT:
    """The cells with these numbers, each of which is given P times over."""
    return op.GatherElements(cells_BNP, op.Reshape(cell_BSX, shape_BNP), axis=1)


@script()
def take_rows(cache_BHTD: FLOAT, position_BSW: INT32, zeros_H1D: INT32) -> FLOAT:
    """Whole rows, with their heads side by side: [batch, position * window, heads * size]."""
    position_BHXD = op.Reshape(position_BSW, [0, 1, -1, 1]) + zeros_H1D
    rows_BXHD = op.Transpose(op.GatherElements(cache_BHTD, position_BHXD, axis=2), perm=[0, 2, 1, 3])
    return op.Reshape(rows_BXHD, [0, 0, -1])


@script()
def split_heads(rows_BSE: FLOAT, shape_BSHD: INT64) -> FLOAT:
    return op.Transpose(op.Reshape(rows_BSE, shape_BSHD), perm=[0, 2, 1, 3])
