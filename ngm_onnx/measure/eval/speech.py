"""`eval --audio`: a speech model's word errors beside its base's, on the same clips."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.generation.loop import Generator
from ngm_onnx.measure.clips import Words, new_clips, read_manifest
from ngm_onnx.measure.eval.corpora import corpora_in
from ngm_onnx.measure.listening import Listener
from ngm_onnx.measure.scoring import loaders
from ngm_onnx.measure.statistics import Difference, over_counts
from ngm_onnx.text.terms import read_terms


@dataclass(frozen=True)
class SpeechEvaluation:
    """The base's figures are None where there is no base, and those of terms where none is said."""

    clips: int
    words: int
    corpus_clips: int
    """In the manifest, but left out of all figures, because the corpus holds their text."""
    wer: float
    """Words changed, dropped and added, as a share of the words said."""
    terms_said: int = 0
    terms_missed: float | None = None
    """As a share of those said."""
    missed: dict[str, int] = field(default_factory=dict)
    """How often the model missed each, the commonest first."""
    base_wer: float | None = None
    difference: Difference | None = None
    base_terms_missed: float | None = None
    terms_difference: Difference | None = None
    verdict: str | None = None


def evaluate_speech(
    model: StrPath,
    audio: StrPath,
    *,
    base: StrPath | None = None,
    terms: StrPath | None = None,
    language: str | None = None,
    device: str = "cpu",
) -> SpeechEvaluation:
    """Does the model transcribe the clips of a manifest better than `base`, by default itself without
    its memory? `terms` is a list whose misses are counted, by default the model's own."""
    listed, all_clips = None if terms is None else read_terms(Path(terms)), read_manifest(audio)
    with corpora_in(model, base) as corpora:
        clips = new_clips(all_clips, corpora, least=2)
    files, said = ModelFiles.find(model), [clip.text for clip in clips]
    listed = listed or ((Memory.of(files.load()) or Memory(0)).terms or {}).get("terms", [])
    sides = [Generator(load()) for load in loaders(model, base, device)]
    listeners = [Listener(some, language) for some in ([sides] if base is None else [sides[:1], sides[1:]])]
    heard = [texts for one in listeners for texts in one.transcripts([clip.audio for clip in clips])]
    words = Words(files.folder, listeners[0].language)
    lengths, terms_said = (
        words.errors(said, [""] * len(said)),
        words.terms_missed(listed, said, [""] * len(said)),
    )
    if not lengths.any():
        raise NgmError(f"{audio} has no words in its texts, so there is no rate of errors")
    errors, *base_errors = (words.errors(said, texts) for texts in heard)
    missed, *base_missed = (words.terms_missed(listed, said, texts) for texts in heard)
    found = SpeechEvaluation(
        len(clips),
        int(lengths.sum()),
        len(all_clips) - len(clips),
        _share(errors, lengths) or 0.0,
        int(terms_said.sum()),
        _share(missed, terms_said),
        dict(
            Counter(t for some in words.missed(listed, said, heard[0]) for t in some.elements()).most_common()
        ),
    )
    if not base_errors:
        return found
    difference = over_counts(errors, base_errors[0], lengths)
    return replace(
        found,
        base_wer=_share(base_errors[0], lengths),
        difference=difference,
        base_terms_missed=_share(base_missed[0], terms_said),
        terms_difference=over_counts(missed, base_missed[0], terms_said) if found.terms_said else None,
        verdict=difference.verdict(),
    )


def _share(counts: np.ndarray, totals: np.ndarray) -> float | None:
    return float(counts.sum() / totals.sum()) if totals.any() else None
