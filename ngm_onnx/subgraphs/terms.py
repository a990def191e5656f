"""Terms: a boost for each token that starts one, and for each that goes on with one.

`corpus/terms.py` lays out the tables.
"""

from onnxscript import FLOAT, INT32, script
from onnxscript import opset18 as op


@script()
def followers(
    leaf_BS: INT32, first_N1: INT32, last_N1: INT32, count_K: INT32, token_E: INT32, boost_E: FLOAT
) -> tuple[INT32, FLOAT]:
    """`count` is 0, 1, ... A leaf that has fewer entries repeats its last."""
    entry_BSK = op.Min(op.Gather(first_N1, leaf_BS) + count_K, op.Gather(last_N1, leaf_BS))
    return op.Gather(token_E, entry_BSK), op.Gather(boost_E, entry_BSK)
