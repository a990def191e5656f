"""The corpus memory's lookup: which tokens have followed the context, and how often, at several orders.

A few wide steps down a search tree lead each position to one block of the sorted corpus (see
`corpus/tables.py`). A rare context is counted among that block's rows. A frequent one has a summary.

F counts a tree node's keys, R a block's rows, O the orders, K a summary's followers, and M the *slots*:
the block's followers, then each order's.
"""

from onnxscript import FLOAT, INT32, INT64, script
from onnxscript import opset18 as op


@script()
def descend(context_BSW1: FLOAT, node_BS: INT32, keys_NWF: FLOAT, halving_W1: FLOAT, fanout: INT32) -> INT32:
    """The child to go to: the number of a node's keys that sort after the context.

    Each weight is larger than all later ones together, so the first token that differs decides.
    """
    sign_BSWF = op.Clip(op.Gather(keys_NWF, node_BS) - context_BSW1, -1.0, 1.0)
    after_BSF1 = op.Clip(op.Transpose(sign_BSWF, perm=[0, 1, 3, 2]) @ halving_W1, 0.0, 1.0)
    return node_BS * fanout + op.Cast(op.ReduceSum(after_BSF1, [2, 3], keepdims=0), to=INT32.dtype)


@script()
def match_lengths(
    context_BSW1: FLOAT, position_BS1R: INT32, tokens: FLOAT, back_W1: INT32, lengths_W1: FLOAT, width: FLOAT
) -> tuple[FLOAT, FLOAT]:
    """How many of the context's newest tokens each row shares, and the most. `lengths` is 0, 1, ..."""
    same_BSWR = op.Cast(op.Gather(tokens, position_BS1R - back_W1) == context_BSW1, to=FLOAT.dtype)
    length_BS1R = op.ReduceMin(same_BSWR * width + lengths_W1, [2])
    return length_BS1R, op.ReduceMax(length_BS1R, [3])


@script()
def members(length_BS1R: FLOAT, longest_BS11: FLOAT, least_O1: FLOAT, most_O1: FLOAT) -> tuple[FLOAT, FLOAT]:
    """The length of each order's context, and 1 for each row that has it."""
    length_BSO1 = op.Min(op.Max(longest_BS11, least_O1), most_O1)
    return length_BSO1, op.Cast(length_BS1R >= length_BSO1, to=FLOAT.dtype)


@script()
def summary_numbers(
    block_BS: INT32, length_BSO1: FLOAT, member_BSOR: FLOAT, summary_of: INT32, stride: INT32, edges_2: INT32
) -> INT32:
    """A frequent context takes in the block's first row or the next block's, and either knows its summary."""
    length_BSO2 = op.Cast(op.Gather(member_BSOR, [0, -1], axis=3) * length_BSO1, to=INT32.dtype)
    entry_BSO2 = op.Unsqueeze(block_BS * stride, [2, 3]) + edges_2 + length_BSO2
    return op.ReduceMax(op.Gather(summary_of, entry_BSO2), [3], keepdims=0)


@script()
def slots(
    follower_BS1R: FLOAT, member_BSOR: FLOAT, summary_BSOX: FLOAT, parts_4: INT64, own_OX: FLOAT
) -> tuple[FLOAT, FLOAT, FLOAT]:
    """Each slot's token, how often it counts at each order, and each order's total."""
    follower_BSOK, count_BSOK, total_BSO1, is_rare_BSO1 = op.Split(summary_BSOX, parts_4, axis=3)
    counted_BSOR = member_BSOR * is_rare_BSO1
    token_BS1M = op.Concat(follower_BS1R, op.Reshape(follower_BSOK, [0, 0, 1, -1]), axis=3)
    weight_BSOM = op.Concat(counted_BSOR, op.Reshape(count_BSOK, [0, 0, 1, -1]) * own_OX, axis=3)
    return token_BS1M, weight_BSOM, op.ReduceSum(counted_BSOR, [3]) + total_BSO1


@script()
def tally(candidate_BS1C: FLOAT, token_BS1M: FLOAT, weight_BSOM: FLOAT) -> FLOAT:
    """Each candidate's count at each order: the weights of all slots that hold it."""
    same_BSMC = op.Reshape(token_BS1M, [0, 0, -1, 1]) == candidate_BS1C
    return weight_BSOM @ op.Cast(same_BSMC, to=FLOAT.dtype)
