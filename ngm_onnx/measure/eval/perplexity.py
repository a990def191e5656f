"""`eval --text`: a model's perplexity beside its base's, on the same tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.measure.eval.corpora import corpora_in
from ngm_onnx.measure.eval.lines import exact_lines
from ngm_onnx.measure.eval.pairs import Pairs
from ngm_onnx.measure.scoring import Scorer, Scores, loaders, perplexity_of
from ngm_onnx.measure.statistics import NEGLIGIBLE, Difference, over_tokens
from ngm_onnx.measure.windows import Texts, sample_windows, scored_tokens
from ngm_onnx.progress import progress
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.tokens import load_tokenizer


@dataclass(frozen=True)
class Evaluation:
    """The base's figures are None where there is no base, and those of lines unless they are asked for."""

    tokens: int
    text_tokens: int
    """More than `tokens` if the text was sampled."""
    corpus_tokens: int
    """Of the text, but left out of all figures, because the model's corpus or the base's holds them."""
    perplexity: float
    top1: float
    """The share of the tokens that the model ranks first."""
    lines: int | None = None
    exact_lines: float | None = None
    """The share of the lines that it gets wholly right."""
    base_perplexity: float | None = None
    difference: Difference | None = None
    """In nats a token; below zero is better."""
    top1_changed: float | None = None
    base_top1: float | None = None
    top1_difference: Difference | None = None
    base_exact_lines: float | None = None
    lines_difference: Difference | None = None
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
    lines: bool = False,
    seed: int = 0,
    device: str = "cpu",
) -> Evaluation:
    """Does the model predict the texts better than `base`, by default itself without its memory?

    A text of over `max_tokens` tokens is sampled, in windows from all over it; 0 takes all of it.
    An encoder-decoder takes records, whose two `fields` are the source and the target.
    """
    load_model, *load_base = loaders(model, base, device)
    draw = Pairs.sample if Interface.of(ModelFiles.find(model).load().graph).encoded else sample_windows
    with corpora_in(model, base) as corpora:
        sample = draw(model, texts, fields, window=window, max_tokens=max_tokens, seed=seed, corpora=corpora)
    windows, targets = sample.windows, np.concatenate([ids[1:] for ids in sample.windows])
    score = sample.score if isinstance(sample, Pairs) else partial(score_windows, windows=windows)
    judge_lines = partial(exact_lines, load_tokenizer(ModelFiles.find(model).folder), windows)
    if lines and len(judge_lines(targets)) < 2:
        raise NgmError("--lines needs a text in which two or more whole lines follow another")
    scores = score(load_model(), label="model")
    right = 1.0 * (scores.best == targets)
    found = Evaluation(
        len(targets),
        sample.text_tokens,
        sample.corpus_tokens,
        perplexity_of(scores.losses),
        float(right.mean()),
    )
    if lines:
        right_lines = judge_lines(scores.best)
        found = replace(found, lines=len(right_lines), exact_lines=float(right_lines.mean()))
    if not load_base:
        return found
    base_scores = score(load_base[0](), label="base")
    if lines:
        base_lines = judge_lines(base_scores.best)
        found = replace(
            found,
            base_exact_lines=float(base_lines.mean()),
            lines_difference=over_tokens(right_lines - base_lines),
        )
    difference, base_right = over_tokens(scores.losses - base_scores.losses), base_scores.best == targets
    return replace(
        found,
        base_perplexity=perplexity_of(base_scores.losses),
        difference=difference,
        top1_changed=float(np.mean(scores.best != base_scores.best)),
        base_top1=float(base_right.mean()),
        top1_difference=over_tokens(right - base_right),
        verdict=difference.verdict(),
    )


def score_windows(runner: Runner, windows: Sequence[np.ndarray], label: str) -> Scores:
    scorer, parts = Scorer(runner), []
    with progress(label, total=scored_tokens(windows), unit="tokens") as bar:
        for ids in windows:
            parts.append(scorer.score(ids))
            bar.update(len(ids) - 1)
    return Scores.join(parts)
