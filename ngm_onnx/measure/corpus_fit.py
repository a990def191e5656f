"""Fit the corpus memory's weights to a text, from one pass of the model."""

from collections.abc import Sequence
from dataclasses import astuple, fields
from typing import NamedTuple

import numpy as np

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.tables import MAX_CONTINUATIONS, MAX_LENGTH
from ngm_onnx.passes.recipe import CorpusWeights

_PULL_TO_DEFAULTS = 0.5  # nats for a squared unit of weight; it matters only where the text says little


class Observations(NamedTuple):
    """For each predicted token: the match's length and features, and what each side gave the token."""

    lengths: np.ndarray
    features: np.ndarray
    log_model: np.ndarray
    log_corpus: np.ndarray


def features(length: int, count: int, followers: np.ndarray, log_p: np.ndarray) -> np.ndarray:
    """Of one match, in the order of `CorpusWeights`. `log_p` is the model's distribution."""
    shares = np.unique(followers, return_counts=True)[1] / len(followers)
    purity = shares @ shares * np.log(len(followers))
    confidence, agreement = np.exp(log_p.max()), np.exp(log_p[followers]).mean()
    return np.array([1, np.log(length), np.log(count), len(shares) == 1, purity, confidence, agreement])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def observe(
    index: Index, ids: np.ndarray, logits: np.ndarray, caps: tuple[int, int] = (MAX_LENGTH, MAX_CONTINUATIONS)
) -> Observations:
    """One window: its ids, and the model's logits at each of them."""
    rows = []
    for t, target in enumerate(ids[1:]):
        log_p = log_softmax(logits[t])
        length, count, followers = index.sample(ids[: t + 1], *caps)
        share = np.mean(followers == target) if length else 0
        seen = features(length, count, followers, log_p) if length else np.zeros(len(fields(CorpusWeights)))
        rows.append((length, seen, log_p[target], np.log(share) if share else -np.inf))
    return Observations(*map(np.array, zip(*rows, strict=True)))


def losses(seen: Observations, weights: CorpusWeights) -> np.ndarray:
    """Of the mixture, in nats for each token."""
    return _losses_and_slopes(seen, np.array(astuple(weights)))[0]


def fit(windows: Sequence[Observations]) -> CorpusWeights:
    from scipy.optimize import minimize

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
