"""NGM (arXiv 2605.16893), in fp32 whatever the model's type: squares of its activations overflow fp16.

    g_n[t] = (e[t-n+1] + ... + e[t]) / n
    h'[t]  = h[t] + scale * sum over n of relu(cos(h[t], g_n[t])) * g_n[t]

N counts the n-gram sizes, and M all positions of all rows.
"""

from collections.abc import Sequence

import numpy as np
from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript import opset18 as op


def averaging_matrix(ngrams: Sequence[int]) -> np.ndarray:
    """Row n holds 1/n for each of the n newest tokens."""
    sizes = np.array(ngrams)[:, None]
    return ((np.arange(max(ngrams)) < sizes) / sizes).astype(np.float32)


@script()
def ngram_vectors(e_BSWE: FLOAT, seen_BSW: BOOL, average_NW: FLOAT, shape_MNE: INT64) -> FLOAT:
    """g. Rows before the first token count as zero, and the divisor stays n."""
    weights_BSNW = op.Where(op.Unsqueeze(seen_BSW, [2]), average_NW, 0.0)
    return op.Reshape(weights_BSNW @ e_BSWE, shape_MNE)


@script()
def directions(g_MNE: FLOAT) -> FLOAT:
    """g / |g| as columns, so that one product gives every cosine. A zero vector stays zero."""
    return op.Transpose(g_MNE / op.Max(op.ReduceL2(g_MNE, [2]), 1e-12), perm=[0, 2, 1])


@script()
def cosine(h_M1E: FLOAT, directions_MEN: FLOAT) -> FLOAT:
    return (h_M1E @ directions_MEN) / op.Max(op.ReduceL2(h_M1E, [2]), 1e-12)


# Each of settings.GATES has a script of its name.
@script()
def relu_gate(cosine_M1N: FLOAT) -> FLOAT:
    return op.Relu(cosine_M1N)


@script()
def signed_gate(cosine_M1N: FLOAT) -> FLOAT:
    return op.Identity(cosine_M1N)


@script()
def none_gate(cosine_M1N: FLOAT) -> FLOAT:
    return op.Clip(cosine_M1N, 1.0, 1.0)


@script()
def term(gate_M1N: FLOAT, g_MNE: FLOAT, scale: FLOAT) -> FLOAT:
    """scale * sum over n of gate_n * g_n. ONNX Runtime folds the scale into the product."""
    return scale * op.MatMul(gate_M1N, g_MNE)
