"""A manifest of sounds with their transcripts, and the word errors in other transcripts of them."""

import json
import mimetypes
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jiwer
import numpy as np
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from ngm_onnx.corpus.overlap import SHORTEST_DOCUMENT, Overlap
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath, read_config
from ngm_onnx.text.files import read_lines
from ngm_onnx.text.terms import needs_no_space

_WRITTEN_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my", "km")


class Clip(NamedTuple):
    audio: Path
    text: str


def read_manifest(manifest: StrPath) -> list[Clip]:
    """JSON Lines of `audio` and `text`. A relative path starts at the manifest's folder."""
    clips, like = [], '{"audio": "a.wav", "text": "Hi."}'
    if (mimetypes.guess_type(manifest)[0] or "").startswith("audio"):
        raise NgmError(f"{manifest} is a sound; --audio takes a manifest with a line like {like} for each")
    for number, line in enumerate(read_lines(path := Path(manifest)), 1):
        if line.strip():
            try:
                record = {name.lower(): value for name, value in json.loads(line).items()}
                clips.append(clip := Clip(path.parent / record["audio"], " ".join(record["text"].split())))
                clip.text.encode()
            except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
                raise NgmError(f"{path}, line {number}: not like {like}") from error
            if not os.path.isfile(clip.audio):  # noqa: PTH113  (Path's raises on a long name)
                raise NgmError(f"{path}, line {number}: there is no audio file {clip.audio}")
    return clips


def new_clips(clips: list[Clip], corpora: Sequence[Overlap], least: int) -> list[Clip]:
    """Without those whose text a corpus holds. A few words may be there by chance."""
    new = [
        clip
        for clip in clips
        if _count_words(clip.text) < SHORTEST_DOCUMENT or not any(c.holds(f" {clip.text}") for c in corpora)
    ]
    if len(new) < least:
        held = f", once the {len(clips) - len(new)} whose text is in the corpus are left out" * (new != clips)
        raise NgmError(f"the manifest has {len(new)} clips{held}; it takes {least}")
    return new


class Words:
    """Compares texts as Whisper's paper does: letter case, punctuation and the form of numbers don't count.

    In a language that is written without spaces, each character is a word.
    """

    def __init__(self, model_folder: Path, language: str | None) -> None:
        self._by_character = language in _WRITTEN_WITHOUT_SPACES
        spellings = read_config(model_folder, "normalizer.json")
        self._normalise = EnglishTextNormalizer(spellings) if language == "en" else BasicTextNormalizer()

    def of(self, text: str) -> list[str]:
        words = self._normalise(text).split()
        return [*"".join(words)] if self._by_character else words

    def errors(self, right: Sequence[str], heard: Sequence[str]) -> np.ndarray:
        """For each pair of texts: the words that were changed, dropped or added."""
        pairs = zip(right, heard, strict=True)
        found = (_aligned(self.of(said), self.of(written)) for said, written in pairs)
        return np.array([one.substitutions + one.deletions + one.insertions for one in found], float)

    def terms_missed(self, terms: Sequence[str], right: Sequence[str], heard: Sequence[str]) -> np.ndarray:
        """For each pair of texts: how often a term was said and not written."""
        return np.array([missed.total() for missed in self.missed(terms, right, heard)], float)

    def missed(self, terms: Sequence[str], right: Sequence[str], heard: Sequence[str]) -> list[Counter[str]]:
        listed = set(filter(None, (tuple(self.of(term)) for term in terms)))
        lengths = set(map(len, listed))

        def terms_in(text: str) -> Counter[str]:
            return Counter(" ".join(words) for words in _phrases(self.of(text), lengths) if words in listed)

        pairs = zip(right, heard, strict=True)
        return [terms_in(said) - terms_in(written) for said, written in pairs]

    def corrected(self, heard: str, right: str) -> str:
        """`right`, but in the letter case and punctuation of `heard` wherever the two have the same word."""
        ours, theirs = right.split(), heard.split()
        keys = (["".join(self.of(word)) or "-" for word in words] for words in (ours, theirs))
        words = []
        for chunk in _aligned(*keys).alignments[0]:
            own, other = (
                ours[chunk.ref_start_idx : chunk.ref_end_idx],
                theirs[chunk.hyp_start_idx : chunk.hyp_end_idx],
            )
            words += other if chunk.type == "equal" else own
        return "".join(f" {word}" for word in words)


def _count_words(text: str) -> int:
    return len(text.split()) + sum(map(needs_no_space, text))


def _aligned(right: list[str], heard: list[str]) -> jiwer.WordOutput:
    return jiwer.process_words(" ".join(right), " ".join(heard))


def _phrases(words: list[str], lengths: set[int]) -> Iterator[tuple[str, ...]]:
    return (tuple(words[at : at + n]) for n in lengths for at in range(len(words) - n + 1))
