"""What the scorer needs for speech, where the sound has left few tokens to choose from.

The model's favourites are candidates too, and probability only moves among the candidates. So each mark, such
as a language, a timestamp or the end, keeps exactly the probability that it had.
"""

from onnxscript import FLOAT, INT32, INT64, script
from onnxscript import opset18 as op

from ngm_onnx.subgraphs.scorer import LEAST_PROBABILITY

_LARGEST_BOOST = 60.0  # whose exponential fp32 holds
_NOTHING = 1e-37


@script()
def favourites(p_BS1V: FLOAT, id_V: FLOAT, count: INT64) -> tuple[FLOAT, FLOAT]:
    """The likeliest tokens, and the p of the last. A favourite is above that, so a tie decides nothing."""
    p_BS1K, token_BS1K = op.TopK(p_BS1V, count)
    return op.Gather(id_V, token_BS1K), op.Max(op.Gather(p_BS1K, [-1], axis=3), LEAST_PROBABILITY)


@script()
def favoured(present_BS1C: FLOAT, p_BS1C: FLOAT, bar_BS11: FLOAT) -> FLOAT:
    """A favourite is present with no count at all."""
    return op.Where(p_BS1C > bar_BS11, 1.0, present_BS1C)


@script()
def is_new(recent_BSW: FLOAT, newest_L1: INT32, earlier_LJ: INT32) -> FLOAT:
    """0 where the newest L tokens have been said before, and also where nothing has been said yet.

    There the memory must rest: it would keep a loop going, or put the corpus's favourite words into silence.
    """
    same_BSLJ = op.Gather(recent_BSW, earlier_LJ, axis=2) == op.Gather(recent_BSW, newest_L1, axis=2)
    return 1.0 - op.ReduceMax(op.ReduceMin(op.Cast(same_BSLJ, to=FLOAT.dtype), [2]), [3])


@script()
def spelling(token_BS1C: INT32, traits_VX: FLOAT) -> FLOAT:
    """[batch, position, trait, token]"""
    return op.Transpose(op.Gather(traits_VX, op.Squeeze(token_BS1C, [2])), perm=[0, 1, 3, 2])


@script()
def within_reach(score_BS1C: FLOAT, favourite_1: INT64, reach: FLOAT) -> FLOAT:
    """No token gains more than `reach` on the model's own choice, so none that the sound rules out wins."""
    return op.Min(score_BS1C, op.Gather(score_BS1C, favourite_1, axis=3) + reach)


@script()
def conserved(boost_BS1C: FLOAT, p_BS1C: FLOAT, present_BS1C: FLOAT, token_BS1C: FLOAT) -> FLOAT:
    """The boosts, less the one number that leaves the candidates their total probability."""
    copies_BS1C = op.ReduceSum(
        op.Cast(op.Reshape(token_BS1C, [0, 0, -1, 1]) == token_BS1C, to=FLOAT.dtype), [2]
    )
    before_BS1C = p_BS1C * present_BS1C / copies_BS1C
    capped_BS1C = op.Min(boost_BS1C, _LARGEST_BOOST)
    after_BS11 = op.ReduceSum(before_BS1C * op.Exp(capped_BS1C), [3]) + _NOTHING
    return capped_BS1C - op.Log(after_BS11 / (op.ReduceSum(before_BS1C, [3]) + _NOTHING))
