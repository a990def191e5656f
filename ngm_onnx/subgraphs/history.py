"""The history layer: one more cache layer, whose row for a position holds that position's token.

A step writes its tokens, works out where each one's window lies, and reads the windows back.
A window lists the newest token first. `seen` is false where it reaches back before the first token.

Ids are stored as base-256 digits, which fp16 and bf16 hold exactly. No size that comes from `Shape`
enters the arithmetic: on a GPU it would have to be copied from the host in every step.
"""

from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript import opset18 as op

DIGITS = 3
MAX_VOCABULARY = 256**DIGITS


def place_values(length: int) -> list[int]:
    """For a row of this length: three digits, then places so high that their digits are 0."""
    return [256 ** min(place, DIGITS) for place in range(length)]


@script()
def to_digits(ids_BS: INT64, places_D: INT64) -> INT64:
    return op.Mod(op.Unsqueeze(ids_BS, [2]) / places_D, 256)


@script()
def from_digits(digits_BSWD: INT64, places_D: INT64) -> INT64:
    return op.ReduceSum(digits_BSWD * places_D, [3], keepdims=0)


@script()
def ones_like(ids_BS: INT64) -> INT64:
    return op.Clip(ids_BS, 1, 1)


@script()
def place_by_length(ones_BS: INT64, last_B: INT64) -> tuple[INT64, INT64, INT64]:
    """In GroupQueryAttention's cache a row has no gaps, and its newest token is at `last`.

    Returns where the step starts, each token's offset from there, and the last offset. Only a first
    prompt has padding, on the right, and it starts at 0.
    """
    offset_BS = op.CumSum(ones_BS, 1, exclusive=1)
    newest_B1 = op.Slice(offset_BS, [-1], [2147483647], [1])
    return op.Max(op.Reshape(last_B, [-1, 1]) - newest_B1, 0), offset_BS, newest_B1


@script()
def windows_by_length(start_B1: INT64, offset_BS: INT64, back_W: INT64) -> tuple[INT64, BOOL]:
    position_BSW = op.Unsqueeze(start_B1 + offset_BS, [2]) - back_W
    return op.Max(position_BSW, 0), position_BSW >= 0


@script()
def windows_by_mask(tokens_BS: INT64, mask_BT: INT64, back_W: INT64) -> tuple[INT64, BOOL]:
    """Positions in a cache that keeps its padding, wherever the mask puts it."""
    count_BT = op.CumSum(mask_BT, 1)
    position_BT = op.CumSum(op.Max(mask_BT, 1), 1, exclusive=1)
    # Entry k becomes the position of real token k. Padding goes to entry -1, which is then spare.
    of_token_BT = op.ScatterElements(position_BT, count_BT * mask_BT - 1, position_BT, axis=1)
    new = op.Slice(op.Shape(tokens_BS), [1], [2])
    count_BS = op.Slice(count_BT, op.Neg(new), [2147483647], [1])
    token_BSW = op.Unsqueeze(count_BS, [2]) - (back_W + 1)
    position_BSW = op.GatherND(of_token_BT, op.Unsqueeze(op.Max(token_BSW, 0), [3]), batch_dims=1)
    return position_BSW, token_BSW >= 0


@script()
def read_inputs(tokens_BS: INT64, position_BSW: INT64) -> INT64:
    """Without a past, the window's ids or embeddings are among the inputs."""
    return op.GatherND(tokens_BS, op.Unsqueeze(position_BSW, [3]), batch_dims=1)


@script()
def read_first_head(cache_BHTD: FLOAT, position_BSW: INT64) -> FLOAT:
    head_and_position_BSW2 = op.Unsqueeze(position_BSW, [3]) * op.Constant(value_ints=[0, 1])
    return op.GatherND(cache_BHTD, head_and_position_BSW2, batch_dims=1)


@script()
def read_all_heads(cache_BHTD: FLOAT, position_BSW: INT64, heads_H2: INT64) -> FLOAT:
    head_and_position_BSWH2 = op.Unsqueeze(position_BSW, [3, 4]) * op.Constant(value_ints=[0, 1]) + heads_H2
    return op.Reshape(op.GatherND(cache_BHTD, head_and_position_BSWH2, batch_dims=1), [0, 0, 0, -1])


@script()
def split_heads(rows_BSE: FLOAT, shape_BSHD: INT64) -> FLOAT:
    return op.Transpose(op.Reshape(rows_BSE, shape_BSHD), perm=[0, 2, 1, 3])
