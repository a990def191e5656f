"""Whether steps of different lengths give the same logits, to the bit.

A model that rounds its activations to int8 can turn a last-bit difference into a whole logit. ONNX Runtime
has a kernel of its own for the attention of a single token, and other processors may differ in other ways.
So this is tried where the model runs.
"""

from collections.abc import Sequence

import numpy as np

from ngm_onnx.runtime.runner import Runner

_PROMPT = 2
_CUTS = (2, 3, 5)
"""Kernels work on tiles of rows, so these leave different remainders."""


def least_step(runner: Runner) -> int | None:
    """The fewest tokens from which on all steps agree: 1, 2, or None if neither will do."""
    ids = np.arange(_PROMPT + sum(_CUTS))[None]
    decoding = runner.start(ids.shape[1])
    decoding.step(ids[:, :_PROMPT], keep=1)
    whole = decoding.step(ids[:, _PROMPT:])

    def agrees(cuts: Sequence[int]) -> bool:
        decoding.rewind(_PROMPT)
        parts = [decoding.step(ids[:, decoding.length :][:, :tokens]) for tokens in cuts]
        return np.array_equal(np.concatenate(parts, axis=1), whole[:, : sum(cuts)])

    if not agrees(_CUTS):
        return None
    return 1 if agrees([1, 1, 1]) else 2
