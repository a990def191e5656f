"""`tune`: choose settings on one half of a text, and judge them on the other."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ngm_onnx.corpus.overlap import Overlap
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath, check_file
from ngm_onnx.measure.probe import Probe
from ngm_onnx.measure.scoring import perplexity_of
from ngm_onnx.measure.statistics import Difference, over_tokens
from ngm_onnx.measure.tune import fitting
from ngm_onnx.measure.tune.corpus import fit_scorer, hold_out
from ngm_onnx.measure.tune.evidence import Evidence, Observer
from ngm_onnx.measure.tune.search import SIZES, Search
from ngm_onnx.measure.windows import Texts, halves, sample_windows, scored_tokens
from ngm_onnx.passes.corpus import CorpusPass
from ngm_onnx.passes.corpus.scorer import default_weights
from ngm_onnx.passes.settings import CORPUS_OFF, Network, NgmSettings, ScorerWeights
from ngm_onnx.pipeline.corpus import open_corpus, saved_keys
from ngm_onnx.pipeline.keys import keys_of
from ngm_onnx.pipeline.recipe import Recipe
from ngm_onnx.progress import progress
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.documents import as_paths
from ngm_onnx.text.files import suffix_of
from ngm_onnx.text.records import SUFFIXES as RECORDS

MIN_BUDGET = 2_000

_WINDOW = 256
_TEXT_SHARE = 0.2
"""Of the budget. Half of that text is held out and run twice, which leaves the rest for the search."""
_TEXT_SHARE_WITHOUT_NGM = 0.6
_JUDGED_TOKENS = 8000
_NGM_OFF = NgmSettings(scale=0.0)


@dataclass(frozen=True)
class Trial:
    """What was chosen on the first half, and how it did on the held-out one."""

    settings: NgmSettings | ScorerWeights
    perplexity_without: float
    perplexity: float
    difference: Difference
    verdict: str

    @classmethod
    def of(cls, settings: NgmSettings | ScorerWeights, losses: np.ndarray, without: np.ndarray) -> "Trial":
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
    texts: Texts | None = None,
    output: StrPath | None = None,
    *,
    corpus: Texts | None = None,
    neighbours: bool = False,
    ngm: bool = True,
    fields: Sequence[str] | None = None,
    budget: int = 140_000,
    seed: int = 0,
    force: bool = False,
    device: str = "cpu",
) -> Tuning:
    """Find the recipe that predicts the texts best, and write it to `output`.

    With no `texts`, a part of the corpus is held out of it to serve as one.
    At most about `budget` tokens go through the model. A memory that it already has is ignored.
    """
    if not ngm and corpus is None:
        raise NgmError("there is nothing to tune: NGM is left out, and no corpus is given")
    if budget < MIN_BUDGET:
        raise NgmError(f"the budget must be at least {MIN_BUDGET:,} tokens")
    if corpus is None and (texts is None or neighbours):
        raise NgmError("give --corpus" if neighbours else "give a text to tune on with --text, or a --corpus")
    texts, sources = (None if paths is None else as_paths(paths) for paths in (texts, corpus))
    check_file(output, force=force, sources=[*(texts or ()), *(sources or ())])
    size = int(budget * (_TEXT_SHARE if ngm else _TEXT_SHARE_WITHOUT_NGM))
    with ExitStack() as temporary:
        memory = None
        held: list[np.ndarray] = []
        if sources:
            is_for_corpus = not texts or any(suffix_of(path) in RECORDS for path in sources)
            memory = _corpus(
                model, sources, fields if is_for_corpus else None, neighbours, output, device, temporary
            )
            if not texts:
                held, index, keys = hold_out(memory.index, memory.keys, size, seed, temporary)
                memory = CorpusPass(index, keys=keys)
        corpora, window = [Overlap(memory.index)] if memory else [], _WINDOW if ngm else 2 * _WINDOW
        sample = sample_windows(
            model, texts, fields, window=window, max_tokens=size, seed=seed, corpora=corpora, tokenized=held
        )
        searched, held_out = halves(sample.windows, seed)
        recipe = Recipe(None if memory else _NGM_OFF)
        done = Tuning(recipe, scored_tokens(searched), scored_tokens(held_out), sample.corpus_tokens)
        if ngm:
            left = budget - size * (2 if memory else 1)
            done = _with_ngm(done, Probe(model, NgmSettings(ngrams=SIZES), device), searched, held_out, left)
        if memory:
            done = _with_corpus(done, model, memory, searched, held_out, seed, device)
    if output is not None:
        done.recipe.write(output, force=force)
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


def _corpus(
    model: StrPath,
    sources: list[Path],
    fields: Sequence[str] | None,
    neighbours: bool,
    output: StrPath | None,
    device: str,
    temporary: ExitStack,
) -> CorpusPass:
    files = ModelFiles.find(model)
    index = open_corpus(sources, files.folder, fields, temporary)
    if not neighbours:
        return CorpusPass(index)
    saved = saved_keys(index, sources, Path(output or index.path), temporary)
    return CorpusPass(index, keys=keys_of(files, index, saved, device))


def _with_corpus(
    done: Tuning,
    model: StrPath,
    memory: CorpusPass,
    searched: list[np.ndarray],
    held_out: list[np.ndarray],
    seed: int,
    device: str,
) -> Tuning:
    """A network needs more text than its verdict does, so of a long held-out half it is fitted on most."""
    every = max(scored_tokens(held_out) // _JUDGED_TOKENS, 1)
    judged, fitted = held_out[::every], searched + [ids for at, ids in enumerate(held_out) if at % every]
    observer, start = (
        Observer(model, done.recipe.ngm, memory, device),
        default_weights(Network.NEIGHBOURS if memory.keys else Network.COUNTS),
    )
    weights = fit_scorer(observer, Runner(model, device, remove_memory), start, fitted, seed)
    seen = Evidence.join([observer.observe(ids) for ids in progress("judging", judged)])
    trial = Trial.of(weights, fitting.losses(seen, weights), seen.base_losses)
    if done.ngm is None:
        done = replace(done, search_tokens=scored_tokens(fitted), held_out_tokens=scored_tokens(judged))
    if trial.verdict != "better":
        return replace(done, corpus=trial, recipe=replace(done.recipe, corpus=CORPUS_OFF))
    return replace(done, corpus=trial, recipe=replace(done.recipe, corpus=weights), verdict="better")
