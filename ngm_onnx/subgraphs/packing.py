"""The packed history: fp32 holds a whole id, so position t is simply number t of the key's first head.

An id's place follows from its position alone, so a rewind needs no repair. N counts a cache's numbers.
"""

from onnxscript import FLOAT, INT32, INT64, script
from onnxscript import opset18 as op


@script()
def begun(past_BHTD: FLOAT, start_B11: INT32, before_1D: FLOAT) -> FLOAT:
    """The D ids before the step. An empty cache has none to read, and none is needed."""
    past_BN = op.Reshape(past_BHTD, [0, -1])
    before = op.Cast(op.Slice(before_1D, [0, 0], op.Shape(past_BN)), to=INT32.dtype)
    return op.GatherElements(past_BN, op.Reshape(start_B11, [0, 1]) + before, axis=1)


@script()
def rows(
    new_BS: FLOAT,
    begun_BD: FLOAT,
    start_B11: INT32,
    offset_BS1: INT32,
    newest_B11: INT32,
    size: INT32,
    column_X: INT32,
    shape_BSX: INT64,
) -> tuple[FLOAT, INT32]:
    """The rows to write, and the number of the last.

    There is one for each token, from the row that the step starts in. They hold that row's earlier ids
    again, then the step's, and then its last as filler.
    """
    row_B11 = start_B11 / size
    # An id before the step has a negative offset, and so is counted from the end, among the begun ones.
    offset_BSX = op.Min((row_B11 + offset_BS1) * size - start_B11 + column_X, newest_B11)
    ids = op.GatherElements(op.Concat(new_BS, begun_BD, axis=1), op.Reshape(offset_BSX, [0, -1]), axis=1)
    return op.Reshape(ids, shape_BSX), op.Reshape(row_B11 + newest_B11, [-1])


@script()
def read(cache_BHTD: FLOAT, position_BSW: INT32, shape_BSW: INT64) -> INT32:
    ids = op.GatherElements(op.Reshape(cache_BHTD, [0, -1]), op.Reshape(position_BSW, [0, -1]), axis=1)
    return op.Cast(op.Reshape(ids, shape_BSW), to=INT32.dtype)
