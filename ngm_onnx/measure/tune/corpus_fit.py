"""Fit the corpus memory's weights to a text, from the evidence that the graph itself gathers in one pass."""

from collections.abc import Sequence
from dataclasses import astuple, fields
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from ngm_onnx.measure.scoring import score_logits
from ngm_onnx.passes.settings import CorpusWeights
from ngm_onnx.runtime.runner import Runner

_PULL_TO_DEFAULTS = 0.5  # nats for a squared unit of weight; it matters only where the text says little


class Observations(NamedTuple):
    """For each predicted token: the match's length and features, and what each side gave the token."""

    lengths: np.ndarray
    features: np.ndarray
    log_model: np.ndarray
    log_corpus: np.ndarray


def observe(runner: Runner, ids: np.ndarray) -> Observations:
    """One window. The runner's graph has the corpus pass's values as outputs."""
    names = [field.name for field in fields(CorpusWeights) if field.name != "bias"]
    decoding = runner.start(len(ids), outputs=["unmixed", "matched", "token", "share", *names])
    decoding.step(ids[None, :-1])
    seen = {name: value[0] for name, value in decoding.outputs.items()}
    features = np.hstack([np.ones_like(seen["matched"]), *(seen[name] for name in names)])
    share = np.max(seen["share"] * (seen["token"] == ids[1:, None]), axis=1)
    with np.errstate(divide="ignore"):
        return Observations(
            seen["matched"][:, 0], features, -score_logits(seen["unmixed"], ids[1:]).losses, np.log(share)
        )


def losses(seen: Observations, weights: CorpusWeights) -> np.ndarray:
    """Of the mixture, in nats for each token."""
    return _losses_and_slopes(seen, np.array(astuple(weights)))[0]


def fit(windows: Sequence[Observations]) -> CorpusWeights:
    seen = Observations(*map(np.concatenate, zip(*windows, strict=True)))
    defaults = np.array(astuple(CorpusWeights()))

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        (loss, slope), away = _losses_and_slopes(seen, weights), weights - defaults
        return (
            loss.sum() + _PULL_TO_DEFAULTS * away @ away,
            slope @ seen.features + 2 * _PULL_TO_DEFAULTS * away,
        )

    return CorpusWeights(*minimize(objective, defaults, jac=True, method="L-BFGS-B").x.round(2))


def _losses_and_slopes(seen: Observations, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A slope is by the log-odds: λ, less the corpus's part in the token's probability."""
    odds = np.where(seen.lengths > 0, seen.features @ weights, -np.inf)
    mixed, total = np.logaddexp(seen.log_model, odds + seen.log_corpus), np.logaddexp(0, odds)
    return total - mixed, np.exp(odds - total) - np.exp(odds + seen.log_corpus - mixed)
