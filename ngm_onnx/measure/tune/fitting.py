"""Fit the scorer by Adam. With boosts b, a position's loss rises by  log(1 + Σ p (e^b - 1)) - Σ wanted b."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ngm_onnx.measure.tune.evidence import Evidence
from ngm_onnx.passes.corpus import features
from ngm_onnx.passes.settings import ScorerWeights
from ngm_onnx.progress import progress

_WINDOWS_A_STEP = 4
_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.99
_CHECKS = 12  # of the validation windows, over a whole fit
_LARGEST_BOOST = 60.0  # whose exponential fp32 holds
_DECIMALS = 4


class _Network(NamedTuple):
    hidden: np.ndarray
    bias: np.ndarray
    output: np.ndarray


def losses(seen: Evidence, weights: ScorerWeights) -> np.ndarray:
    """With these weights, in nats for each predicted token."""
    return seen.base_losses + _forward(_as_network(weights), seen)[0]


def fit(
    start: ScorerWeights,
    windows: Sequence[Evidence],
    validation: Evidence,
    steps: int,
    rate: float,
    decay: float,
) -> ScorerWeights:
    """The weights on the way from `start` that do best on `validation`. `decay` pulls back to the start."""
    sample = np.concatenate([window.features[::4] for window in windows] + [validation.features])
    mean, spread = (sample.mean(0), np.maximum(sample.std(0), 0.1)) if len(sample) else (0, 1)
    first = _as_network(start)
    change, speed, square = ([np.zeros_like(part) for part in first] for _ in range(3))
    best, least, rng = first, _forward(first, validation)[0].sum(), np.random.default_rng(0)
    network = first
    for step in progress("fitting", range(1, steps + 1)):
        batch = Evidence.join([windows[at] for at in rng.integers(len(windows), size=_WINDOWS_A_STEP)])
        hidden, bias, output = _gradient(network, batch)
        # The steps are taken as if each feature had mean 0 and spread 1.
        gradient = (hidden - np.outer(mean, bias)) / np.reshape(spread, (-1, 1)), bias, output
        pace = rate * min(1, 10 * step / steps, 2 * (1 - step / steps) + 0.01)
        for at, slope in enumerate(gradient):
            speed[at] += (1 - _MOMENTUM) * (slope - speed[at])
            square[at] += (1 - _SQUARES_MOMENTUM) * (slope**2 - square[at])
            typical = np.sqrt(square[at] / (1 - _SQUARES_MOMENTUM**step)) + 1e-8
            change[at] -= pace * (speed[at] / typical + decay * change[at])
        moved = change[0] / np.reshape(spread, (-1, 1))
        network = _Network(
            first.hidden + moved,
            first.bias + change[1] - np.sum(np.reshape(mean, (-1, 1)) * moved, 0),
            first.output + change[2],
        )
        if step % max(steps // _CHECKS, 1) == 0 and (loss := _forward(network, validation)[0].sum()) < least:
            best, least = network, loss
    hidden, bias, output = (part.astype(float).round(_DECIMALS).tolist() for part in best)
    return ScorerWeights(dict(zip(_names(start), hidden, strict=True)), bias, output)


def _names(weights: ScorerWeights) -> list[str]:
    return [name for names in features.names(weights.network) for name in names]


def _as_network(weights: ScorerWeights) -> _Network:
    parts = [weights.hidden[name] for name in _names(weights)], weights.bias, weights.output
    return _Network(*(np.array(part, np.float32) for part in parts))


def _forward(network: _Network, seen: Evidence) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each position's rise in loss; the hidden layer; and the slope of the loss by each score."""
    hidden = np.maximum(seen.features @ network.hidden + network.bias, 0)
    boost = np.minimum(hidden @ network.output * seen.present, _LARGEST_BOOST)
    raised, size = seen.p * np.exp(boost), len(seen.base_losses)
    untouched = np.maximum(1 - np.bincount(seen.position, seen.p, size), 1e-7)
    total = untouched + np.bincount(seen.position, raised, size)
    rise = np.log(total) - np.bincount(seen.position, seen.wanted * boost, size)
    return rise, hidden, ((raised / total[seen.position] - seen.wanted) * seen.present).astype(np.float32)


def _gradient(network: _Network, seen: Evidence) -> _Network:
    rise, hidden, slope = _forward(network, seen)
    slope /= len(rise)
    back = (hidden > 0) * slope[:, None]
    return _Network(seen.features.T @ back * network.output, back.sum(0) * network.output, slope @ hidden)
