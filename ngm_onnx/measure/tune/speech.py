"""`tune --audio`: fit the scorer to a speech model's own mistakes, and judge it by word errors."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice

import numpy as np

from ngm_onnx.corpus.overlap import Overlap
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath, check_file
from ngm_onnx.generation.loop import Generator
from ngm_onnx.generation.reading import Task
from ngm_onnx.measure.clips import Clip, Words, new_clips, read_manifest
from ngm_onnx.measure.listening import Listener
from ngm_onnx.measure.statistics import Difference, over_counts
from ngm_onnx.measure.tune import fitting
from ngm_onnx.measure.tune.evidence import Evidence, Observer, with_only
from ngm_onnx.measure.windows import Texts
from ngm_onnx.passes.corpus import CorpusPass
from ngm_onnx.passes.corpus.scorer import default_weights
from ngm_onnx.passes.settings import CORPUS_OFF, Network, ScorerWeights
from ngm_onnx.pipeline.corpus import open_corpus
from ngm_onnx.pipeline.recipe import Recipe
from ngm_onnx.pipeline.spoken import as_spoken
from ngm_onnx.progress import progress
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.documents import as_paths
from ngm_onnx.text.tokens import encode

FEWEST_CLIPS = 12

_JUDGED, _VALIDATION = 3, 5  # one clip in so many
_STEPS, _RATE, _DECAY = 400, 1e-3, 0.5


@dataclass(frozen=True)
class SpeechTuning:
    """The rates of word errors are on the held-out clips."""

    recipe: Recipe
    """The fitted weights or the defaults, whichever made fewer errors; off if that was worse than none."""
    fitted_clips: int
    held_out_clips: int
    corpus_clips: int
    """In the manifest, but not used, because the corpus holds their text."""
    base_wer: float
    default_wer: float
    wer: float
    """With the fitted weights."""
    difference: Difference
    """Of the better weights against the base."""
    verdict: str


def tune_speech(
    model: StrPath,
    audio: StrPath,
    output: StrPath | None = None,
    *,
    corpus: Texts,
    fields: Sequence[str] | None = None,
    language: str | None = None,
    seed: int = 0,
    force: bool = False,
    device: str = "cpu",
) -> SpeechTuning:
    """Fit the corpus's weights to the clips of a manifest, and write a recipe to `output`."""
    if seed < 0:
        raise NgmError("the seed must be 0 or more")
    check_file(output, force=force, sources=as_paths([audio, *as_paths(corpus)]))
    all_clips, folder = read_manifest(audio), ModelFiles.find(model).folder
    base = Generator(Runner(model, device, remove_memory))
    listener, defaults = Listener([base], language), default_weights(Network.SPEECH)
    with ExitStack() as temporary:
        index = temporary.enter_context(as_spoken(open_corpus(as_paths(corpus), folder, fields, temporary)))
        clips = new_clips(all_clips, [Overlap(index)], FEWEST_CLIPS)
        clips = [clips[at] for at in np.random.default_rng(seed).permutation(len(clips))]
        judged, memory = clips[: len(clips) // _JUDGED], CorpusPass(index, hears=True)
        weights = _fit(Observer(model, None, memory, device), listener, clips[len(judged) :], defaults)
        passes = memory, replace(memory, weights=weights)
        sides = [Generator(Runner(model, device, partial(with_only, None, one))) for one in passes]
    heard = Listener([*sides, base], language).transcripts([clip.audio for clip in judged])
    words, said = Words(folder, listener.language), [clip.text for clip in judged]
    with_defaults, with_fitted, without, lengths = (words.errors(said, t) for t in (*heard, [""] * len(said)))
    if not lengths.any():
        raise NgmError(f"the clips of {audio} that were held out have no words in their texts")
    chosen, errors = (
        (weights, with_fitted) if with_fitted.sum() < with_defaults.sum() else (defaults, with_defaults)
    )
    difference = over_counts(errors, without, lengths)
    recipe = Recipe(None, CORPUS_OFF if difference.verdict() == "worse" else chosen)
    if output is not None:
        recipe.write(output, force=force)
    base_wer, default_wer, wer = (
        float(e.sum() / lengths.sum()) for e in (without, with_defaults, with_fitted)
    )
    counts = len(clips) - len(judged), len(judged), len(all_clips) - len(clips)
    return SpeechTuning(recipe, *counts, base_wer, default_wer, wer, difference, difference.verdict())


def right_ids(base: Generator, words: Words, task: Task, heard: str, said: str) -> np.ndarray:
    """The scorer should mend words, and not learn a transcript's style: so the base's own is kept."""
    ids = [*task.ids, *encode(base.chat.tokenizer, words.corrected(heard, said)), min(base.chat.stop_ids)]
    return np.array(ids[: base.runner.context_length])


def _fit(observer: Observer, listener: Listener, clips: list[Clip], start: ScorerWeights) -> ScorerWeights:
    (base,), seen = listener.decoders, []
    words_in = cache(partial(Words, base.runner.files.folder))
    for clip in progress("reading the evidence", clips):
        task, *more = islice(listener.tasks(clip.audio), 2)
        if more:
            raise NgmError(f"{clip.audio} is over 30 s long; to tune on it, cut it and its text into clips")
        ids = right_ids(base, words_in(task.language), task, base.generate(task).text, clip.text)
        seen.append(observer.observe(ids, task.encoded, len(task.ids)))
    fitted = [clip for at, clip in enumerate(seen) if at % _VALIDATION]
    return fitting.fit(start, fitted, Evidence.join(seen[::_VALIDATION]), _STEPS, _RATE, _DECAY)
