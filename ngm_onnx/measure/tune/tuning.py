"""`tune`: choose settings on one half of a text, and judge them on the other."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.overlap import Overlap
from ngm_onnx.corpus.retokenize import in_ids_of
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath, check_file, new_file
from ngm_onnx.measure.probe import Probe
from ngm_onnx.measure.scoring import perplexity_of
from ngm_onnx.measure.statistics import Difference, over_tokens
from ngm_onnx.measure.tune import corpus_fit
from ngm_onnx.measure.tune.search import SIZES, Search
from ngm_onnx.measure.windows import Texts, halves, sample_windows, scored_tokens
from ngm_onnx.passes.corpus import CorpusPass
from ngm_onnx.passes.ngm import NgmPass
from ngm_onnx.passes.settings import CorpusWeights, NgmSettings
from ngm_onnx.passes.taps import tap_exposed
from ngm_onnx.pipeline.recipe import Recipe
from ngm_onnx.progress import progress
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.documents import as_paths

MIN_BUDGET = 2_000

_WINDOW = 256
_TEXT_SHARE = 0.2
"""Of the budget. Half of that text is held out and run twice, which leaves the rest for the search."""
_NGM_OFF = NgmSettings(scale=0.0)
_CORPUS_OFF = CorpusWeights(bias=-1000.0)


@dataclass(frozen=True)
class Trial:
    """What was chosen on the first half, and how it did on the held-out one."""

    settings: NgmSettings | CorpusWeights
    perplexity_without: float
    perplexity: float
    difference: Difference
    verdict: str

    @classmethod
    def of(cls, settings: NgmSettings | CorpusWeights, losses: np.ndarray, without: np.ndarray) -> "Trial":
        difference = over_tokens(losses - without)
        return cls(settings, perplexity_of(without), perplexity_of(losses), difference, difference.verdict())


@dataclass(frozen=True)
class Tuning:
    recipe: Recipe
    """Holds what was better on the held-out half. What was not is switched off."""
    search_tokens: int
    held_out_tokens: int
    corpus_tokens: int
    """Of the text, but not used, because the corpus holds them."""
    verdict: str = "no effect"
    """Of the recipe, which is never worse."""
    ngm: Trial | None = None
    corpus: Trial | None = None
    """Added to the recipe's NGM."""


def tune(
    model: StrPath,
    texts: Texts,
    output: StrPath | None = None,
    *,
    corpus: StrPath | None = None,
    ngm: bool = True,
    fields: Sequence[str] | None = None,
    budget: int = 140_000,
    seed: int = 0,
    force: bool = False,
    device: str = "cpu",
) -> Tuning:
    """Find the recipe that predicts the texts best, and write it to `output`.

    At most about `budget` tokens go through the model. A memory that it already has is ignored.
    """
    if not ngm and corpus is None:
        raise NgmError("there is nothing to tune: NGM is left out, and no corpus is given")
    if budget < MIN_BUDGET:
        raise NgmError(f"the budget must be at least {MIN_BUDGET:,} tokens")
    texts = as_paths(texts)
    check_file(output, force=force, sources=texts)
    with (
        nullcontext() if corpus is None else in_ids_of(ModelFiles.find(model).folder, Index(corpus)) as index
    ):
        size = int(budget * (_TEXT_SHARE if ngm else 0.5))
        corpora = [Overlap(index)] if index else []
        sample = sample_windows(
            model, texts, fields, window=_WINDOW, max_tokens=size, seed=seed, corpora=corpora
        )
        searched, held_out = halves(sample.windows, seed)
        recipe = Recipe(_NGM_OFF if index is None else None)
        done = Tuning(recipe, scored_tokens(searched), scored_tokens(held_out), sample.corpus_tokens)
        if ngm:
            left = budget - size * (1 if index is None else 2)
            done = _with_ngm(done, Probe(model, NgmSettings(ngrams=SIZES), device), searched, held_out, left)
        if index is not None:
            runner = Runner(model, device, partial(_add_memories, done.recipe.ngm, index))
            done = _with_corpus(done, runner, searched, held_out)
    if output is not None:
        with new_file(output, force=force) as staged:
            staged.write_text(done.recipe.to_toml(), encoding="utf-8")
    return done


def _with_ngm(
    done: Tuning, probe: Probe, searched: list[np.ndarray], held_out: list[np.ndarray], budget: int
) -> Tuning:
    with progress("tuning NGM", total=budget + 2 * done.held_out_tokens, unit="tokens") as bar:
        search = Search(probe, searched, budget, bar.update)
        settings = search.best()
        trial = Trial.of(settings, search.losses(settings, held_out), search.losses(None, held_out))
    if trial.verdict != "better":
        return replace(done, ngm=trial)
    return replace(done, ngm=trial, recipe=Recipe(settings), verdict="better")


def _add_memories(ngm: NgmSettings | None, index: Index, model: ir.Model) -> None:
    remove_memory(model)
    if ngm:
        NgmPass(ngm)(model)
    CorpusPass(index)(model)
    tap_exposed(model)


def _with_corpus(
    done: Tuning, runner: Runner, searched: list[np.ndarray], held_out: list[np.ndarray]
) -> Tuning:
    weights = corpus_fit.fit([corpus_fit.observe(runner, ids) for ids in progress("fitting", searched)])
    seen = [corpus_fit.observe(runner, ids) for ids in progress("judging", held_out)]
    losses = np.concatenate([corpus_fit.losses(window, weights) for window in seen])
    trial = Trial.of(weights, losses, -np.concatenate([window.log_model for window in seen]))
    if trial.verdict != "better":
        return replace(done, corpus=trial, recipe=replace(done.recipe, corpus=_CORPUS_OFF))
    return replace(done, corpus=trial, recipe=replace(done.recipe, corpus=weights), verdict="better")
