"""Choose a token from logits."""

import math
from dataclasses import dataclass

import numpy as np

from ngm_onnx.errors import NgmError


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. Top-k applies before top-p, as in transformers."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < np.inf:
            raise NgmError(f"temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise NgmError(f"top-k must be 1 or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise NgmError(f"top-p must be above 0 and at most 1, not {self.top_p}")

    def choose(self, logits: np.ndarray, rng: np.random.Generator) -> int:
        """By a race of exponential clocks. Unlike a search in the running sum of the probabilities, its
        winner survives last-bit changes in the logits, so a seed gives one text however the steps are cut."""
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise NgmError("the model's logits are not finite")
        if self.temperature == 0:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits[best]) / np.float64(self.temperature))
        if self.top_k is not None or self.top_p < 1:
            ranked = np.sort(weights)[::-1][: self.top_k]
            mass = ranked.cumsum()
            weights[weights < ranked[np.searchsorted(mass, self.top_p * mass[-1])]] = 0
        return int((weights / rng.standard_exponential(len(weights))).argmax())
