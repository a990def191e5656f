"""Paired differences between two models, with 95% intervals and a verdict."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

NEGLIGIBLE = 0.001
"""A smaller difference is no effect, however certain: 0.1% of a perplexity, or 0.1 points of an accuracy."""

_BLOCKS, _SHORTEST_BLOCK = 32, 16


@dataclass(frozen=True)
class Difference:
    """The model's mean less the base's, and its 95% interval."""

    mean: float
    low: float
    high: float

    def verdict(self, higher_is_better: bool = False) -> str:
        """better, worse or no effect."""
        if self.low <= 0 <= self.high or abs(self.mean) < NEGLIGIBLE:
            return "no effect"
        return "better" if (self.mean > 0) == higher_is_better else "worse"

    def as_percent(self) -> str:
        """A difference in nats as the change in perplexity."""
        mean, low, high = 100 * np.expm1([self.mean, self.low, self.high])
        digits = 2 if high - low >= 0.1 else 4
        return f"{mean:+.{digits}f}% [{low:+.{digits}f}, {high:+.{digits}f}]"

    def as_points(self, most: float = 1.0) -> str:
        """A difference of two shares, each from 0 to `most`."""
        low, high = 100 * np.clip([self.low, self.high], -most, most)
        return f"{100 * self.mean:+.1f} points [{low:+.1f}, {high:+.1f}]"


def over_tokens(differences: np.ndarray) -> Difference:
    """Of two or more tokens in the order of the text. Neighbours go together, so blocks are resampled."""
    blocks = np.array_split(differences, np.clip(len(differences) // _SHORTEST_BLOCK, 2, _BLOCKS))
    return _around(differences.mean(), np.array([block.mean() for block in blocks]))


def over_items(scores: np.ndarray, base_scores: np.ndarray) -> Difference:
    """Of two or more independent items."""
    units = differences = scores - base_scores
    if np.isin([scores, base_scores], (0, 1)).all():
        # Right or wrong: with few disagreements the spread is underrated, so one each way is added.
        units = np.append(differences, (-1, 1))
    return _around(differences.mean(), units)


def over_counts(counts: np.ndarray, base_counts: np.ndarray, totals: np.ndarray) -> Difference:
    """Of a rate over two or more independent items, such as the wrong words among all words of some clips."""
    differences = (counts - base_counts) / totals.mean()
    rate = differences.mean()
    # The totals vary from sample to sample too. And with few disagreements, one each way is added.
    units = np.append(differences - rate * totals / totals.mean(), np.array([-1, 1]) / totals.mean())
    return _around(rate, units)


def _around(mean: float, units: np.ndarray) -> Difference:
    """Student's interval on the bootstrap's error: its percentiles are too narrow for few units."""
    count = len(units)
    error = stats.bootstrap((units,), np.mean, n_resamples=2000, batch=100, method="basic", rng=0)
    margin = stats.t.ppf(0.975, count - 1) * error.standard_error * np.sqrt(count / (count - 1))
    return Difference(float(mean), float(mean - margin), float(mean + margin))
