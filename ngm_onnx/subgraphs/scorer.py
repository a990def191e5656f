"""What is added to a candidate's logit. All other logits stay as they are.

For each kind of evidence, a candidate has a count c out of a total C. The model gives it probability p.
The scorer is a small network over those: one hidden layer, the same for every candidate.

The ∞-gram paper's mixture (arXiv 2401.17377), P = (1 - λ) p + λ c / C, is such a scorer too:

    softplus(log(λ / (1 - λ)) + log(c / C) - log p)

C also counts the candidates, O the kinds of evidence, and X the features.
"""

from onnxscript import FLOAT, INT32, script
from onnxscript import opset18 as op

LEAST_PROBABILITY = 1e-35
"""Lower ones count as this. So a boost is finite, and a token that the model masks stays masked."""


@script()
def probabilities(logits_BSV: FLOAT) -> FLOAT:
    return op.Unsqueeze(op.Softmax(logits_BSV, axis=2), [2])


@script()
def model_view(p_BS1V: FLOAT, candidate_BS1C: INT32) -> tuple[FLOAT, FLOAT]:
    """p of the candidates, and of the model's own favourite."""
    p_BS1C = op.Max(op.GatherElements(p_BS1V, candidate_BS1C, axis=3), LEAST_PROBABILITY)
    return p_BS1C, op.ReduceMax(p_BS1V, [3])


@script()
def candidate_features(
    count_BSOC: FLOAT, total_BSO1: FLOAT, p_BS1C: FLOAT, others_BSXC: FLOAT, offsets_X1: FLOAT
) -> FLOAT:
    """The logs of c, of the count C * p that the model expects, and of p; then c / C, p and any others."""
    logs_BSXC = op.Log(op.Concat(count_BSOC, total_BSO1 * p_BS1C, p_BS1C, axis=2) + offsets_X1)
    return op.Concat(logs_BSXC, count_BSOC / (total_BSO1 + 0.5), p_BS1C, others_BSXC, axis=2)


@script()
def token_traits(count_V: FLOAT, size: FLOAT, vocabulary: FLOAT, unseen_1X: FLOAT) -> FLOAT:
    """For each id: 1; its log count in the corpus; whether it is there at all; and by how much it is
    commoner, or rarer, than Zipf's law would have it. Row -1 is zeros.

    A runtime works this out as it loads.
    """
    count_V1 = op.Unsqueeze(count_V, [1])
    usual_V1 = size * 0.1 / op.Unsqueeze(op.Range(0.0, vocabulary, 1.0) + 10.0, [1])
    ratio_V1 = op.Log((count_V1 + 0.3) / (usual_V1 + 0.3))
    known_V1 = op.Min(count_V1, 1.0)
    traits_VX = op.Concat(
        op.Max(known_V1, 1.0),
        op.Log(count_V1 + 1.0),
        known_V1,
        op.Relu(ratio_V1),
        op.Relu(0.0 - ratio_V1),
        axis=1,
    )
    return op.Concat(traits_VX, unseen_1X, axis=0)


@script()
def familiarity(recent_BSW: FLOAT, traits_VX: FLOAT) -> tuple[FLOAT, FLOAT]:
    """How many recent tokens there are, and the means of their traits: is this text like the corpus?"""
    sums_BS1X = op.ReduceSum(op.Gather(traits_VX, op.Cast(recent_BSW, to=INT32.dtype)), [2])
    recent_BS11 = op.Gather(sums_BS1X, [0], axis=3)
    means_BS1X = op.Gather(sums_BS1X, [1, 2, 3, 4], axis=3) / op.Max(recent_BS11, 1.0)
    return recent_BS11, op.Reshape(means_BS1X, [0, 0, -1, 1])


@script()
def echo(
    recent_BSW: FLOAT,
    candidate_BS1C: FLOAT,
    newest_L1: INT32,
    earlier_LJ: INT32,
    next_1J: INT32,
    matched_LJ: FLOAT,
    ended_LJ: FLOAT,
) -> tuple[FLOAT, FLOAT]:
    """Where has the text itself said this before, and what did it say next?

    The echo is the longest match among the J earlier places, less a fraction for its distance.
    It comes again for the candidate that followed there, and as 0 for the others.
    """
    same_BSLJ = op.Gather(recent_BSW, earlier_LJ, axis=2) == op.Gather(recent_BSW, newest_L1, axis=2)
    rank_BS1J = op.ReduceMin(op.Where(same_BSLJ, matched_LJ, ended_LJ), [2])
    echo_BS11 = op.ReduceMax(rank_BS1J, [3])
    next_BS1J = op.Gather(recent_BSW, next_1J, axis=2)
    next_BS11 = op.ReduceMax(op.Where(rank_BS1J == echo_BS11, next_BS1J, -1.0), [3])
    return echo_BS11, op.Where(candidate_BS1C == next_BS11, echo_BS11, 0.0)


@script()
def over_followers(weight_BSOM: FLOAT, total_BSO1: FLOAT, x_BS1M: FLOAT) -> FLOAT:
    """The mean x of each order's followers."""
    return (weight_BSOM @ op.Reshape(x_BS1M, [0, 0, -1, 1])) / (total_BSO1 + 0.5)


@script()
def largest(count_BSOC: FLOAT) -> FLOAT:
    return op.ReduceMax(count_BSOC, [3])


@script()
def network(
    candidate_BSXC: FLOAT,
    position_BSY1: FLOAT,
    first_XH: FLOAT,
    first_YH: FLOAT,
    bias_H: FLOAT,
    last_H1: FLOAT,
) -> FLOAT:
    """Weights stand on the right. On the left, CUDA would upload a list of pointers at each step."""
    shared_BS1H = op.Reshape(position_BSY1, [0, 0, 1, -1]) @ first_YH + bias_H
    hidden_BSCH = op.Relu(op.Transpose(candidate_BSXC, perm=[0, 1, 3, 2]) @ first_XH + shared_BS1H)
    return op.Reshape(hidden_BSCH @ last_H1, [0, 0, 1, -1])


@script()
def presence(count_BSOC: FLOAT) -> FLOAT:
    """0 for a slot's filler, which nothing speaks for, and 1 from one occurrence on."""
    return op.Min(op.ReduceSum(count_BSOC, [2]), 1.0)


@script()
def mixture_features(
    weight_BS1C: FLOAT, count_BS1C: FLOAT, total_BS11: FLOAT, p_BS1C: FLOAT, most_read: FLOAT
) -> tuple[FLOAT, FLOAT, FLOAT, FLOAT, FLOAT]:
    """c / C; then the log of C, whether one token alone follows, the purity, and the agreement."""
    some_BS11 = op.Max(total_BS11, 1.0)
    share_BS1C = count_BS1C / some_BS11
    squares_BS11 = op.ReduceSum(weight_BS1C * share_BS1C, [3]) / some_BS11
    sparse_BS11 = op.Cast(squares_BS11 > 0.99, to=FLOAT.dtype)
    purity_BS11 = squares_BS11 * op.Log(op.Min(some_BS11, most_read))
    return (
        share_BS1C,
        op.Log(some_BS11),
        sparse_BS11,
        purity_BS11,
        op.ReduceSum(weight_BS1C * p_BS1C, [3]) / some_BS11,
    )


@script()
def mixture(log_odds_BS11: FLOAT, share_BS1C: FLOAT, p_BS1C: FLOAT) -> FLOAT:
    """The softplus is spelled out, since DirectML lacks it at recent opsets."""
    x_BS1C = log_odds_BS11 + op.Log(op.Max(share_BS1C, LEAST_PROBABILITY)) - op.Log(p_BS1C)
    above_BS1C = op.Relu(x_BS1C)
    return above_BS1C + op.Log(op.Exp(x_BS1C - above_BS1C * 2.0) + 1.0)
