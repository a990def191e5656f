"""What an encoder-decoder starts from: a text, a sound or an image, encoded, and its first tokens."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.config import source_kind
from ngm_onnx.errors import NgmError, naming_extras, refusing
from ngm_onnx.generation.rules import Rules
from ngm_onnx.runtime.encoder import Encoder
from ngm_onnx.runtime.feeds import Encoded
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.chat import Chat
from ngm_onnx.text.conversion import source_tokenizer
from ngm_onnx.text.spelling import Spelling

_ENGLISH_ONLY_VOCABULARY = 51_864  # such a Whisper is told neither a language nor a task
_LONGEST_SOURCE = 4096  # for a model that states no limit, whose attention still grows with the square


class Task(NamedTuple):
    encoded: Encoded
    ids: list[int]
    language: str | None = None
    has_timestamps: bool = False


class Reader:
    def __init__(self, runner: Runner, chat: Chat) -> None:
        self._runner, self._chat, self._folder = runner, chat, runner.files.folder
        self._settings = runner.files.config("config.json") | runner.files.config("generation_config.json")
        self.hears = source_kind(runner.files) == "audio"

    def tasks(self, source: Any, language: str | None = None) -> Iterator[Task]:
        """One, or one for each window of a long sound. With no `language`, Whisper tells it at the start.

        A long sound is heard with timestamps, without which Whisper often stops at a pause.
        """
        if language is not None and not (self.hears and self._languages):
            raise NgmError("--language is only for multilingual speech models")
        if isinstance(source, Task):
            yield source
        elif self.hears:
            windows = self.listen(_as_path(source, "an audio"))
            first = list(islice(windows, 2))
            for encoded in chain(first, windows):
                yield (task := self.transcription(encoded, language, has_timestamps=len(first) > 1))
                language = task.language
        else:
            features = self.source_ids(source)[None] if self.encoder.takes_text else self._pixels(source)
            yield Task(self.encoder(features), self._first_ids())

    def listen(self, path: Path) -> Iterator[Encoded]:
        with naming_extras():
            from ngm_onnx.generation import audio

            for samples in audio.windows(path):
                features = self._extractor(samples, sampling_rate=audio.RATE, return_tensors="np")
                yield self.encoder(features[self._extractor.model_input_names[0]])

    def transcription(self, encoded: Encoded, language: str | None, has_timestamps: bool = False) -> Task:
        if (start := self._mark("startoftranscript")) is None:
            return Task(encoded, self._first_ids())
        marks = [] if has_timestamps else ["notimestamps"]
        if self._languages:
            if language is None:
                logits = self._runner.start(1, encoded=encoded).step(np.array([[start]]))[0, 0]
                language = max(self._languages, key=lambda code: logits[self._languages[code]])
            if (language := language.lower()) not in self._languages:
                codes = " ".join(self._languages)
                raise NgmError(f"{language!r} is no code of a language, such as en; the model has {codes}")
            marks = [language, "transcribe", *marks]
        return Task(encoded, [start, *filter(None, map(self._mark, marks))], language or "en", has_timestamps)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self._runner.files, self._runner.device)

    def rules(self, task: Task) -> Rules:
        last_mark = self._mark("notimestamps") if task.has_timestamps else None
        return self._rules._replace(first_timestamp=last_mark and last_mark + 1)

    @cached_property
    def _rules(self) -> Rules:
        """In a transcript, the end is the only mark, but for any timestamps."""
        words = [word[0] for word in self._settings.get("bad_words_ids") or () if len(word) == 1]
        never = {*words, *(self._settings.get("suppress_tokens") or ())}
        if self.hears and self._runner.vocab_size:
            marks = np.flatnonzero(~Spelling(self._folder, self._runner.vocab_size).is_text)
            never |= {*marks.tolist()} - self._chat.stop_ids
        not_first = self._settings.get("begin_suppress_tokens") or ()
        return Rules(np.array([*never], int), np.array(not_first, int), np.array([*self._chat.stop_ids], int))

    @cached_property
    def _languages(self) -> dict[str, int]:
        """Whisper's, whose tokens lie between its start and its tasks."""
        start, end = self._mark("startoftranscript"), self._mark("translate")
        knows_several = self._settings.get(
            "is_multilingual", self._runner.vocab_size != _ENGLISH_ONLY_VOCABULARY
        )
        ids = range(start + 1, end) if start and end and knows_several else ()
        return {self._chat.tokenizer.id_to_token(id_).strip("<|>"): id_ for id_ in ids}

    @cached_property
    def _extractor(self) -> Any:
        import transformers

        if self._runner.files.config("preprocessor_config.json"):
            return transformers.AutoFeatureExtractor.from_pretrained(self._folder, trust_remote_code=False)
        return transformers.WhisperFeatureExtractor(flow.static_dim(self.encoder.source, 1))  # as in GenAI

    def _mark(self, name: str) -> int | None:
        return self._chat.tokenizer.token_to_id(f"<|{name}|>")

    def _first_ids(self) -> list[int]:
        sections = self._settings, self._settings.get("decoder") or {}
        starts = (section.get("decoder_start_token_id") for section in sections)
        if (start := next((id_ for id_ in starts if id_ is not None), None)) is None:
            raise NgmError(f"no config in {self._folder} has a decoder_start_token_id")
        return [id_ for id_ in (start, self._settings.get("forced_bos_token_id")) if id_ is not None]

    def source_ids(self, source: Any, *, cut: bool = False) -> np.ndarray:
        """With `cut`, a source that is too long loses its end, but for its last token."""
        if isinstance(source, str):
            own = source_tokenizer(self._folder)
            source = own.encode(source).ids if own else self._chat.tokenize(source, add_special_tokens=True)
        limit = self._settings.get("max_position_embeddings") or _LONGEST_SOURCE
        if cut and len(source) > limit:
            source = [*source[: limit - 1], source[-1]]
        if not 0 < len(source) <= limit:
            raise NgmError(f"the source has {len(source):,} tokens, and the model takes from 1 to {limit:,}")
        return np.array(source)

    def _pixels(self, source: Any) -> np.ndarray:
        with naming_extras():
            from PIL import Image, ImageOps
            from transformers import AutoImageProcessor

        path = _as_path(source, "an image")
        with refusing(f"cannot read {path} as an image", (OSError, Image.DecompressionBombError)):
            image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        with refusing(f"cannot load the image processor of {self._folder}", (OSError, ValueError)):
            processor = AutoImageProcessor.from_pretrained(
                self._folder, use_fast=False, trust_remote_code=False
            )
        return processor(image, return_tensors="np")["pixel_values"]


def _as_path(source: Any, kind: str) -> Path:
    with refusing(f"this model takes the path of {kind} file", TypeError):
        return Path(source)
