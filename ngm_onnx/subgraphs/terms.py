"""Terms: a boost for each token that starts one, and for each that goes on with one.

`corpus/terms.py` lays out the tables.
"""

from onnxscript import FLOAT, INT32, script
from onnxscript import opset18 as op


@script()
def taken_back(recent_BSW: FLOAT, newest_L: INT32, start_V: FLOAT) -> tuple[INT32, FLOAT]:
    """A token that was only just said starts no term: with the rest forced, that would make a loop."""
    token_BSL = op.Cast(op.Max(op.Gather(recent_BSW, newest_L, axis=2), 0.0), to=INT32.dtype)
    return token_BSL, op.Gather(0.0 - start_V, token_BSL)


@script()
def followers(
    leaf_BS: INT32, first_N1: INT32, last_N1: INT32, count_K: INT32, token_E: INT32, boost_E: FLOAT
) -> tuple[INT32, FLOAT]:
    """`count` is 0, 1, ... A leaf that has fewer entries repeats its last."""
    entry_BSK = op.Min(op.Gather(first_N1, leaf_BS) + count_K, op.Gather(last_N1, leaf_BS))
    return op.Gather(token_E, entry_BSK), op.Gather(boost_E, entry_BSK)
