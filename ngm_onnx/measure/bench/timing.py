"""Compare times on a noisy machine: take turns, pair the results, and give the ratio an interval."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

Times = dict[str, list[float]]


def one_round(times: Times, calls: Mapping[str, Callable[[], object]], number: int, per: int = 1) -> None:
    """Time each call once, and append its seconds over `per`. The rounds take turns at who goes first."""
    names = list(calls)
    for name in names[number % len(names) :] + names[: number % len(names)]:
        start = time.perf_counter()
        calls[name]()
        times.setdefault(name, []).append((time.perf_counter() - start) / per)


@dataclass(frozen=True)
class Ratio:
    """A time over the base's, with a 95% interval if there were two or more measurements."""

    value: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Ratio":
        """The geometric mean of independent ratios, with Student's interval."""
        logs = np.log(ratios)
        margins = [-1, 1] if len(logs) > 1 else []
        bounds = [sign * stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs) for sign in margins]
        return cls(*np.exp(logs.mean() + np.array([0, *bounds])).tolist())

    def as_overhead(self) -> str:
        if self.low is None or self.high is None:
            return f"{self.value - 1:+.2%} (one run)"
        return f"{self.value - 1:+.2%} [{self.low - 1:+.2%}, {self.high - 1:+.2%}]"


def typical_ratio(times: Sequence[float], base_times: Sequence[float]) -> float:
    """Of consecutive rounds of two calls. The quarters at each end, which interruptions make, are dropped.

    Each order of the two calls has a mean of its own, so the advantage of going first cancels.
    """
    logs = np.log(np.divide(times, base_times))
    by_order = [stats.trim_mean(logs[first::2], 0.25) for first in range(min(len(logs), 2))]
    return float(np.exp(np.mean(by_order)))
