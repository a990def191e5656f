"""Search NGM's layers, sizes and scale in few forward passes.

One pass with NGM at one place gives each token's slope: the change in its log-probability for each unit
of scale. Slopes add up over places, and their mean square estimates the loss's curvature (it is the Fisher
information). So with slopes d, scale s gains about  s * mean(d) - s^2 * mean(d^2) / 2,  and any
combination of places can be rated with no further pass. Only the final scale is tried for real.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from ngm_onnx.measure.probe import Probe
from ngm_onnx.measure.windows import scored_tokens
from ngm_onnx.passes.settings import NgmSettings

SIZES = (1, 2, 3, 5)

_FINALISTS = 8
_NUDGE = 0.05
"""A slope is measured by adding this share of the stream's length: well above rounding, and still linear."""
_MAX_NUDGES, _MAX_STEPS = 10, 4
_ALL_LAYERS, _FINAL_LAYERS, _EACH_SIZE, _EACH_SCALE = 0.45, 0.25, 0.15, 0.15
"""The rounds' shares of the budget."""


class Search:
    """Runs about `budget` tokens through the model. Each round takes new windows while there are any."""

    def __init__(
        self, probe: Probe, windows: Sequence[np.ndarray], budget: int, advance: Callable[[int], object]
    ) -> None:
        self._probe, self._budget, self._advance = probe, budget, advance
        self._next_windows, self._available = cycle(windows), scored_tokens(windows)
        relative = np.sqrt(np.mean(probe.look(max(windows, key=len)).relative_terms() ** 2, axis=1))
        self._nudges = _NUDGE / np.maximum(relative, 1e-5)

    def best(self) -> NgmSettings:
        layers = self._layers()
        nudge = float(self._nudges[layers].min())
        trials = {size: NgmSettings(tuple(layers), (size,), nudge) for size in SIZES}
        slopes = self._slopes(trials, _EACH_SIZE)
        sizes = best_sum(slopes)
        total = np.sum([slopes[size] for size in sizes], axis=0)
        evidence = 2 * _gain(total) * len(total)  # the squared z-score; a doubtful scale is shrunk
        reach = _MAX_NUDGES * nudge
        scale = np.clip(_best_scale(total) * evidence / (1 + evidence), -reach, reach)
        return self._rescaled(NgmSettings(tuple(layers), tuple(sizes), float(f"{scale:.2g}")))

    def _rescaled(self, start: NgmSettings) -> NgmSettings:
        """Double the scale while that helps; if it never does, halve it likewise."""
        windows = self._take(_EACH_SCALE, passes=4)
        best, least = start, self.losses(start, windows).mean()
        for factor in (2, 0.5):
            for _ in range(_MAX_STEPS):
                trial = replace(best, scale=best.scale * factor)
                if (loss := self.losses(trial, windows).mean()) >= least:
                    break
                best, least = trial, loss
            if best is not start:
                break
        return best

    def _layers(self) -> list[int]:
        trials = {
            layer: replace(NgmSettings(), layers=(layer,), scale=nudge)
            for layer, nudge in enumerate(self._nudges.tolist())
        }
        first = self._slopes(trials, _ALL_LAYERS)
        finalists = sorted(first, key=lambda layer: -_gain(first[layer]))[:_FINALISTS]
        second = self._slopes({layer: trials[layer] for layer in finalists}, _FINAL_LAYERS)
        return best_sum({layer: np.concatenate([first[layer], second[layer]]) for layer in finalists})

    def _slopes(self, trials: Mapping[int, NgmSettings], share: float) -> dict[int, np.ndarray]:
        windows = self._take(share, len(trials) + 1)
        base, slopes = self.losses(None, windows), {}
        for key, settings in trials.items():
            gains = base - self.losses(settings, windows)
            slopes[key] = (gains + gains**2 / 2) / settings.scale  # less what the nudge's own size cost
        return slopes

    def _take(self, share: float, passes: int) -> list[np.ndarray]:
        windows, wanted = [], min(max(int(share * self._budget / passes), 1), self._available)
        while wanted:
            windows.append(next(self._next_windows)[: wanted + 1])
            wanted -= len(windows[-1]) - 1
        return windows

    def losses(self, settings: NgmSettings | None, windows: Sequence[np.ndarray]) -> np.ndarray:
        self._probe.use(settings)
        self._advance(scored_tokens(windows))
        return np.concatenate([self._probe.scorer.score(ids).losses for ids in windows])


def best_sum(slopes: Mapping[int, np.ndarray]) -> list[int]:
    """The keys whose slopes gain most under one shared scale, of either sign. Greedy, from each start."""

    def gain(keys: Sequence[int]) -> float:
        return _gain(np.sum([slopes[key] for key in keys], axis=0))

    def grow(keys: list[int]) -> list[int]:
        larger = max([keys, *([*keys, key] for key in slopes if key not in keys)], key=gain)
        return keys if larger is keys else grow(larger)

    return sorted(max((grow([key]) for key in slopes), key=gain))


def _best_scale(slopes: np.ndarray) -> float:
    return float(slopes.mean() / max(np.mean(slopes**2), 1e-30))


def _gain(slopes: np.ndarray) -> float:
    return _best_scale(slopes) * float(slopes.mean()) / 2
