"""Run speech models over clips."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ngm_onnx.errors import NgmError
from ngm_onnx.generation.loop import Generator
from ngm_onnx.generation.reading import Task
from ngm_onnx.progress import progress


class Listener:
    """One encoder, and the decoders that share it."""

    def __init__(self, decoders: Sequence[Generator], language: str | None) -> None:
        self.decoders, self._language, reader = decoders, language, decoders[-1].reader
        if not (reader and reader.hears):
            raise NgmError(f"--audio is for speech models, and {decoders[-1].runner.files.folder} is not one")
        self._reader = reader
        self._languages: Counter[str | None] = Counter()

    @property
    def language(self) -> str | None:
        """The commonest so far."""
        return self._languages.most_common(1)[0][0]

    def tasks(self, sound: Path) -> Iterator[Task]:
        for task in self._reader.tasks(sound, self._language):
            self._languages[task.language] += 1
            yield task

    def transcripts(self, sounds: Sequence[Path]) -> list[Sequence[str]]:
        """Each decoder's."""
        heard = []
        for sound in progress("listening", sounds):
            windows = [
                [decoder.generate(task).text for decoder in self.decoders] for task in self.tasks(sound)
            ]
            heard.append([" ".join(parts) for parts in zip(*windows, strict=True)])
        return list(zip(*heard, strict=True))
