"""Progress bars and remarks. They go to stderr, and the work goes on if nobody can read them there."""

import io
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


class Remarks(io.TextIOBase):
    """stderr as it is now, which may be missing, closed or full."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def write(self, text: str) -> int:
        with suppress(AttributeError, OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def isatty(self) -> bool:
        return self._stream is not None and not self._stream.closed and self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", "ascii")


def progress(
    label: str, items: Iterable[Any] | None = None, *, total: int | None = None, unit: str = "it"
) -> "tqdm[Any]":
    """A bar over `items`, or one to `update` by hand. It shows after a second."""
    from tqdm import tqdm

    stream = Remarks()
    return tqdm(
        items,
        file=stream,
        dynamic_ncols=stream.isatty(),
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit != "it",
        delay=1,
        leave=False,
        mininterval=0.2 if stream.isatty() else 10,
    )
