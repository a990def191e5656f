"""A sound file, in the pieces that a speech model takes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr

from ngm_onnx.errors import NgmError

RATE = 16_000
WINDOW_SECONDS = 30

_SECONDS_TO_CUT_IN = 8
_PAUSE_SECONDS = 0.2


def windows(path: Path) -> Iterator[np.ndarray]:
    """Mono samples at RATE. A longer sound is cut at the quietest moment towards each window's end."""
    if not os.path.isfile(path):  # noqa: PTH113  (Path's raises on a long name)
        raise NgmError(f"there is no audio file {path}")
    with path.open("rb") as raw, _decoding(path), soundfile.SoundFile(raw) as file:
        if not file.frames:
            raise NgmError(f"{path} holds no sound")
        rate, held = file.samplerate, np.zeros(0, np.float32)
        size = WINDOW_SECONDS * rate
        while True:
            more = file.read(size + 1 - len(held), "float32", always_2d=True)
            if not np.isfinite(held := np.concatenate([held, more.mean(1)])).all():
                raise NgmError(f"{path} is damaged: some of its samples are not numbers")
            end = len(held) if len(held) <= size else _quietest(held[:size], rate)
            yield soxr.resample(held[:end], rate, RATE)
            if not len(held := held[end:]):
                return


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise NgmError(
            f"cannot read {path} as WAV, FLAC, MP3 or Ogg; convert it ({error.error_string})"
        ) from error


def _quietest(samples: np.ndarray, rate: int) -> int:
    pause, count = max(int(_PAUSE_SECONDS * rate), 1), int(_SECONDS_TO_CUT_IN / _PAUSE_SECONDS)
    start = max(len(samples) - pause * count, 0)
    loudness = np.square(samples[start:]).reshape(-1, pause).sum(1)
    return start + pause * int(loudness.argmin()) + (pause + 1) // 2
