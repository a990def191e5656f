"""The ∞-gram memory (arXiv 2401.17377). With s the longest suffix of the context that the corpus holds:

    P∞(w) = count(s w) / count(s)               P(w) = (1 - λ) P_model(w) + λ P∞(w)

The corpus's positions are *rows*, sorted by the tokens before them, newest first. The rows of any suffix
are then one range, and the longest suffix is shared with a neighbour of the place where the context
would be inserted. A few wide steps down a search tree find that place, for all positions at once.

F counts the keys of a tree node, R the rows of a block, and K the continuations looked at.
"""

from onnxscript import BOOL, FLOAT, INT32, INT64, script
from onnxscript import opset18 as op

RULED_OUT = -100.0
"""A log-probability below this is a mask, not an estimate."""


@script()
def context(ids_BSW: INT64, seen_BSW: BOOL) -> INT64:
    """Before the first token stands -1, which matches nothing."""
    return op.Unsqueeze(op.Where(seen_BSW, ids_BSW, -1), [2])


@script()
def descend(context_BS1W: INT32, node_BS: INT64, keys_NFW: INT32, halving_W1: FLOAT, fanout: INT64) -> INT64:
    """The child to go to: the number of a node's keys that sort before the context.

    The weights halve down to 1. Each is larger than all later ones together, so the first token that
    differs decides.
    """
    difference_BSFW = op.Cast(context_BS1W - op.Gather(keys_NFW, node_BS), to=FLOAT.dtype)
    before_BSF1 = op.Clip(op.Clip(difference_BSFW, -1.0, 1.0) @ halving_W1, 0.0, 1.0)
    return node_BS * fanout + op.Cast(op.ReduceSum(before_BSF1, [2, 3], keepdims=0), to=INT64.dtype)


@script()
def block_rows(block_BS: INT64, size: INT64, within_R: INT64) -> tuple[INT64, INT64]:
    """A block's rows, and the first of the next block, so that both neighbours are among them."""
    block_BS1 = op.Unsqueeze(block_BS, [2])
    return block_BS1, block_BS1 * size + within_R


@script()
def match_lengths(
    context_BS1W: INT32,
    row_BSR: INT64,
    positions: INT32,
    tokens: INT32,
    back_W: INT32,
    lengths_W: FLOAT,
    width: FLOAT,
) -> FLOAT:
    """How many of the context's newest tokens each row shares. `lengths` is 0, 1, ..., W - 1."""
    before_BSRW = op.Gather(tokens, op.Unsqueeze(op.Gather(positions, row_BSR), [3]) - back_W)
    same_BSRW = op.Cast(before_BSRW == context_BS1W, to=FLOAT.dtype)
    return op.ReduceMin(same_BSRW * width + lengths_W, [3], keepdims=0)


@script()
def longest_match(
    lengths_BSR: FLOAT, block_BS1: INT64, row_BSR: INT64, reach_X2: INT32, with_edges: INT64, stride: INT64
) -> tuple[INT64, INT64, INT64]:
    """The match's length, first row and count. If an edge row is in it, `reach` says how far it runs on."""
    longest_BS1 = op.ReduceMax(lengths_BSR, [2])
    length_BS1 = op.Cast(longest_BS1, to=INT64.dtype)
    reach_BS2 = op.Gather(reach_X2, op.Squeeze(block_BS1 * stride + length_BS1, [2]))
    rows = op.Concat(row_BSR, op.Cast(reach_BS2, to=INT64.dtype), axis=2)
    matches = op.Gather(lengths_BSR == longest_BS1, with_edges, axis=2)
    first_BS1 = op.ReduceMin(op.Where(matches, rows, 2147483647), [2])
    return length_BS1, first_BS1, op.ReduceMax(op.Where(matches, rows, 0), [2]) - first_BS1 + 1


@script()
def continuations(
    first_BS1: INT64, count_BS1: INT64, positions: INT32, tokens: INT32, slots_K: INT64, most: INT64
) -> tuple[INT32, FLOAT, FLOAT, FLOAT]:
    """The tokens that follow the match, or `most` evenly spaced ones; the last is repeated as filler.

    Also each one's weight in an average (0 for filler), its P∞, and how many there are.
    """
    taken_BS1 = op.Min(count_BS1, most)
    row_BSK = first_BS1 + op.Min(slots_K, taken_BS1 - 1) * count_BS1 / taken_BS1
    token_BSK = op.Gather(tokens, op.Gather(positions, row_BSK))
    n_BS1 = op.Cast(taken_BS1, to=FLOAT.dtype)
    weight_BSK = op.Cast(slots_K < taken_BS1, to=FLOAT.dtype) / n_BS1
    same_BSKK = op.Cast(op.Unsqueeze(token_BSK, [2]) == op.Unsqueeze(token_BSK, [3]), to=FLOAT.dtype)
    return token_BSK, weight_BSK, op.Squeeze(op.Unsqueeze(weight_BSK, [2]) @ same_BSKK, [2]), n_BS1


@script()
def model_view(logits_BSV: FLOAT, token_BSK: INT32) -> tuple[FLOAT, FLOAT]:
    """log P_model of the continuations, and P_model of the model's own favourite."""
    log_p_BSV = op.LogSoftmax(logits_BSV, axis=2)
    return op.GatherElements(log_p_BSV, token_BSK, axis=2), op.Exp(op.ReduceMax(log_p_BSV, [2]))


@script()
def expectation(weight_BSK: FLOAT, value_BSK: FLOAT) -> FLOAT:
    """The mean under P∞."""
    return op.ReduceSum(weight_BSK * value_BSK, [2])


@script()
def log_count(count_BS1: INT64) -> FLOAT:
    return op.Log(op.Max(op.Cast(count_BS1, to=FLOAT.dtype), 1.0))


@script()
def is_sparse(purity_BS1: FLOAT) -> FLOAT:
    return op.Cast(purity_BS1 > 0.99, to=FLOAT.dtype)


@script()
def log_odds(length_BS1: INT64, features_BSX: FLOAT, bias: FLOAT, weights_X1: FLOAT) -> FLOAT:
    """log(λ / (1 - λ)). With no match, λ is 0."""
    return op.Where(length_BS1 > 0, bias + features_BSX @ weights_X1, -1e30)


@script()
def boost(log_odds_BS1: FLOAT, share_BSK: FLOAT, log_p_BSK: FLOAT) -> FLOAT:
    """log(P / ((1 - λ) P_model)): what a continuation's logit gains. All other logits stay as they are.

    The gain has a limit, so a token that the model rules out with -inf or a huge negative number stays out.
    """
    return op.Softplus(log_odds_BS1 + op.Log(share_BSK) - op.Max(log_p_BSK, RULED_OUT))
