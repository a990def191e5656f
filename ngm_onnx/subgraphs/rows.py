"""Ids for a decoder that is given only embeddings: each is the nearest row of the table.

The nearest, and not an equal one, since a host may run the graph that embeds them in another precision.
K counts the columns that are compared.
"""

from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op

COLUMNS = 32
_NEAR = 0.3**2  # a row's squared distance, as a share of the embedding's squared length


@script()
def nearest_row(x_BSK: FLOAT, rows_KV: FLOAT, half_squares_V: FLOAT, other: INT64) -> INT64:
    """An embedding that is near no row, such as a part of an image, gets the id `other`."""
    best_BS1, id_BS1 = op.TopK(x_BSK @ rows_KV - half_squares_V, [1])
    square_BS1 = op.ReduceSum(x_BSK * x_BSK, [2])
    is_near_BS1 = square_BS1 - best_BS1 * 2.0 < square_BS1 * _NEAR
    return op.Reshape(op.Where(is_near_BS1, id_BS1, other), [0, -1])
