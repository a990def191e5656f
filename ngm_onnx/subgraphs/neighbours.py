"""Neighbours: the corpus's positions at which the model's final state was most like it is now.

X counts a key's dimensions, P the pages, N the keys read, K the neighbours, and O the sharpnesses.
"""

from onnxscript import FLOAT, INT64, UINT8, script
from onnxscript import opset18 as op

from ngm_onnx.corpus.neighbours import SCALE, ZERO

_ZERO = float(ZERO)


@script()
def project(state_BSE: FLOAT, mean_E: FLOAT, matrix_EX: FLOAT) -> FLOAT:
    return op.MatMul(state_BSE - mean_E, matrix_EX)


@script()
def nearest_pages(query_BSX: FLOAT, centres_XP: FLOAT, count: INT64) -> INT64:
    _, page_BSP = op.TopK(query_BSX @ centres_XP, count)
    return page_BSP


@script()
def nearest_keys(
    query_BSX: FLOAT, page_BSP: INT64, keys_PNX: UINT8, tokens_PN: FLOAT, shape_BSNX: INT64, count: INT64
) -> tuple[FLOAT, FLOAT]:
    """The neighbours' tokens and cosines, the nearest first."""
    key_BSNX = op.Reshape(op.Cast(op.Gather(keys_PNX, page_BSP), to=FLOAT.dtype), shape_BSNX)
    product_BSN = op.Reshape(key_BSNX @ op.Unsqueeze(query_BSX, [3]), [0, 0, -1])
    best_BSK, place_BSK = op.TopK(product_BSN, count)
    cosine_BSK = (best_BSK - op.ReduceSum(query_BSX, [2]) * _ZERO) / SCALE
    token_BSK = op.GatherElements(op.Reshape(op.Gather(tokens_PN, page_BSP), [0, 0, -1]), place_BSK, axis=2)
    return op.Unsqueeze(token_BSK, [2]), op.Unsqueeze(cosine_BSK, [2])


@script()
def weights(cosine_BS1K: FLOAT, sharpness_O1: FLOAT, total: FLOAT) -> tuple[FLOAT, FLOAT]:
    """As counts: the neighbours share `total` by a softmax of their cosines."""
    weight_BSOK = op.Softmax(cosine_BS1K * sharpness_O1, axis=3) * total
    return weight_BSOK, op.ReduceSum(weight_BSOK, [3])
