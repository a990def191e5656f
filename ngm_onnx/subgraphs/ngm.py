"""NGM (arXiv 2605.16893), in fp32 whatever the model's type: squares of its activations overflow fp16.

    g_n[t] = (e[t-n+1] + ... + e[t]) / n
    h'[t]  = h[t] + scale * sum over n of relu(cos(h[t], g_n[t])) * g_n[t]

N counts the n-gram sizes.
"""

from collections.abc import Sequence

import numpy as np
from onnxscript import BOOL, FLOAT, script
from onnxscript import opset18 as op


def averaging_matrix(ngrams: Sequence[int]) -> np.ndarray:
    """Row n holds 1/n for each of the n newest tokens."""
    sizes = np.array(ngrams)[:, None]
    return ((np.arange(max(ngrams)) < sizes) / sizes).astype(np.float32)


@script()
def ngram_vectors(e_BSWE: FLOAT, seen_BSW: BOOL, average_NW: FLOAT) -> FLOAT:
    """g. Rows before the first token count as zero, and the divisor stays n."""
    return (op.Unsqueeze(op.Cast(seen_BSW, to=FLOAT.dtype), [2]) * average_NW) @ e_BSWE


@script()
def unit(x: FLOAT, one_over_root_width_E: FLOAT) -> FLOAT:
    """x / |x|, and 0 for 0. It is spelled as an RMS norm, which ONNX Runtime makes one operator."""
    return x / op.Sqrt(op.ReduceMean(op.Pow(x, 2.0), [-1]) + 1e-30) * one_over_root_width_E


@script()
def cosine(unit_h_BS1E: FLOAT, unit_g_BSNE: FLOAT) -> FLOAT:
    return unit_h_BS1E @ op.Transpose(unit_g_BSNE, perm=[0, 1, 3, 2])


# Each of settings.GATES has a script of its name.
@script()
def relu_gate(cosine_BS1N: FLOAT) -> FLOAT:
    return op.Relu(cosine_BS1N)


@script()
def signed_gate(cosine_BS1N: FLOAT) -> FLOAT:
    return op.Identity(cosine_BS1N)


@script()
def none_gate(cosine_BS1N: FLOAT) -> FLOAT:
    return op.Clip(cosine_BS1N, 1.0, 1.0)


@script()
def term(gate_BS1N: FLOAT, g_BSNE: FLOAT, scale: FLOAT) -> FLOAT:
    """scale * sum over n of gate_n * g_n. ONNX Runtime folds the scale into the product."""
    return scale * op.MatMul(gate_BS1N, g_BSNE)
