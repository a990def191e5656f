"""The history with several ids to a row, for GroupQueryAttention on a CPU.

That kernel reads every row up to the one that it writes, whatever its window. So the ids go R to a row,
four places each, in the first head, and the operator is told of a context that is R times shorter.
An id's place still follows from its position alone, so a rewind needs no repair.
"""

from onnxscript import FLOAT, INT32, INT64, script
from onnxscript import opset18 as op

PLACES = 4


@script()
def first_row(start_B1: INT64, newest_B1: INT64, per_row: INT64) -> tuple[INT64, INT32]:
    """The row that the step starts in, and the last that the operator writes: it takes one a token."""
    row_B1 = start_B1 / per_row
    return row_B1, op.Cast(op.Reshape(row_B1 + newest_B1, [-1]), to=INT32.dtype)


@script()
def begun_row(past_BHTD: FLOAT, row_B1: INT64) -> FLOAT:
    """What that row holds so far. An empty cache gets an empty index, whose sum has a row's shape."""
    head_and_row_B12 = op.Unsqueeze(row_B1, [2]) * op.Constant(value_ints=[0, 1])
    index = op.Slice(head_and_row_B12, [0], op.Slice(op.Shape(past_BHTD), [2], [3]), [1])
    return op.ReduceSum(op.GatherND(past_BHTD, index, batch_dims=1), [1])


@script()
def rows(
    ids_BS: INT64,
    begun_B1D: FLOAT,
    start_B1: INT64,
    offset_BS: INT64,
    newest_B1: INT64,
    per_row: INT64,
    id_of_column_D: INT64,
    places_D: INT64,
) -> FLOAT:
    """The begun row with the step's ids after its own, then further rows. Past the last id comes filler."""
    token_BSD = op.Unsqueeze(offset_BS * per_row - op.Mod(start_B1, per_row), [2]) + id_of_column_D
    within_BSD = op.Mod(token_BSD, op.Unsqueeze(newest_B1 + 1, [2]))
    ids_BSD = op.GatherND(ids_BS, op.Unsqueeze(within_BSD, [3]), batch_dims=1)
    return op.Where(token_BSD < 0, begun_B1D, op.Cast(op.Mod(ids_BSD / places_D, 256), to=FLOAT.dtype))


@script()
def read(cache_BHTD: FLOAT, position_BSW: INT64, digit_P1: INT64, strides_3: INT64, sizes_3: INT64) -> FLOAT:
    """Each position's digits. `strides` and `sizes` turn a place's number into its head, row and column."""
    place_BSWP1 = op.Unsqueeze(position_BSW, [3, 4]) * PLACES + digit_P1
    return op.GatherND(cache_BHTD, op.Mod(place_BSWP1 / strides_3, sizes_3), batch_dims=1)
