"""The arithmetic of the comparisons, in NumPy and double precision."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

_MASKED = -100.0
_GATES: dict[str, Any] = {"relu": lambda x: np.maximum(x, 0), "signed": np.positive, "none": np.ones_like}


def injected_term(h: np.ndarray, e: np.ndarray, ngm: Mapping[str, Any]) -> np.ndarray:
    """NGM's h' - h for one sequence. This is `reference.injected_term` for those who have no PyTorch."""
    h, term = h.astype(np.float64), np.zeros(h.shape)
    for n in ngm["ngrams"]:
        g = (np.tri(len(e)) - np.tri(len(e), k=-n)) @ e / n
        lengths = np.linalg.norm(h, axis=1) * np.linalg.norm(g, axis=1)
        term += _GATES[ngm["gate"]]((h * g).sum(1) / np.where(lengths > 0, lengths, 1))[:, None] * g
    return ngm["scale"] * term


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Masked tokens all get one finite value, so that they can be compared."""
    return np.maximum(special.log_softmax(logits.astype(np.float64), axis=-1), _MASKED)


def largest(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference. A NaN counts as infinite."""
    return float(np.nan_to_num(np.abs(a - b).max(), nan=np.inf, posinf=np.inf))


def distance(actual: np.ndarray, wanted: np.ndarray) -> float:
    """The mean relative distance of centred rows: 0 for the same, and about 1.4 for unrelated ones."""
    actual, wanted = (rows - rows.mean(1, keepdims=True, dtype=np.float64) for rows in (actual, wanted))
    lengths = np.maximum(np.linalg.norm(wanted, axis=1), 1e-30)
    return float(np.nan_to_num(np.mean(np.linalg.norm(actual - wanted, axis=1) / lengths), nan=np.inf))


def kl_divergence(wanted: np.ndarray, actual: np.ndarray) -> float:
    """The mean over positions, from log-probabilities."""
    return max(float((np.exp(wanted) * (wanted - actual)).sum(1).mean()), 0.0)
