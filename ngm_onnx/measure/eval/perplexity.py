"""`eval --text`: a model's perplexity beside its base's, on the same tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ngm_onnx.folders import StrPath
from ngm_onnx.measure.eval.corpora import corpora_in
from ngm_onnx.measure.scoring import Scorer, Scores, loaders, perplexity_of
from ngm_onnx.measure.statistics import NEGLIGIBLE, Difference, over_tokens
from ngm_onnx.measure.windows import Texts, sample_windows, scored_tokens
from ngm_onnx.progress import progress
from ngm_onnx.runtime.runner import Runner


@dataclass(frozen=True)
class Evaluation:
    """The fields from `base_perplexity` to `verdict` are None where there is no base."""

    tokens: int
    text_tokens: int
    """More than `tokens` if the text was sampled."""
    corpus_tokens: int
    """Of the text, but left out of all figures, because the model's corpus or the base's holds them."""
    perplexity: float
    base_perplexity: float | None = None
    difference: Difference | None = None
    """In nats a token; below zero is better."""
    top1_changed: float | None = None
    verdict: str | None = None
    threshold: float = NEGLIGIBLE


def evaluate(
    model: StrPath,
    texts: Texts,
    *,
    base: StrPath | None = None,
    fields: Sequence[str] | None = None,
    max_tokens: int = 32_000,
    window: int = 512,
    seed: int = 0,
    device: str = "cpu",
) -> Evaluation:
    """Does the model predict the texts better than `base`, by default itself without its memory?

    A text of over `max_tokens` tokens is sampled, in windows from all over it; 0 takes all of it.
    """
    load_model, *load_base = loaders(model, base, device)
    with corpora_in(model, base) as corpora:
        sample = sample_windows(
            model, texts, fields, window=window, max_tokens=max_tokens, seed=seed, corpora=corpora
        )
    scores = score_windows(load_model(), sample.windows, "model")
    alone = Evaluation(
        len(scores.losses), sample.text_tokens, sample.corpus_tokens, perplexity_of(scores.losses)
    )
    if not load_base:
        return alone
    base_scores = score_windows(load_base[0](), sample.windows, "base")
    difference = over_tokens(scores.losses - base_scores.losses)
    return replace(
        alone,
        base_perplexity=perplexity_of(base_scores.losses),
        difference=difference,
        top1_changed=float(np.mean(scores.best != base_scores.best)),
        verdict=difference.verdict(),
    )


def score_windows(runner: Runner, windows: Sequence[np.ndarray], label: str) -> Scores:
    scorer, parts = Scorer(runner), []
    with progress(label, total=scored_tokens(windows), unit="tokens") as bar:
        for ids in windows:
            parts.append(scorer.score(ids))
            bar.update(len(ids) - 1)
    return Scores.join(parts)
