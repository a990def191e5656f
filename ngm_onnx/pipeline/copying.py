"""Copy weights as files, never loading them. A sparse file stays sparse."""

import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_CHUNK_BYTES = 2**20


def bytes_on_disk(path: Path) -> int:
    with path.open("rb", buffering=0) as file:
        return sum(end - start for start, end in _extents(file))


def copy(source: Path, target: Path, advance: Callable[[int], object]) -> None:
    """Not a link: ONNX refuses to read linked weights, at both ends."""
    target.parent.mkdir(parents=True, exist_ok=True)
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    with source.open("rb", buffering=0) as reader, target.open("wb") as writer:
        for start, end in _extents(reader):
            reader.seek(start)
            writer.seek(start)
            while count := reader.readinto(buffer[: end - reader.tell()]):
                advance(writer.write(buffer[:count]))
        writer.truncate(reader.seek(0, os.SEEK_END))


def _extents(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """The stretches of a file that hold data."""
    size, end = file.seek(0, os.SEEK_END), 0
    if not hasattr(os, "SEEK_DATA"):  # Windows
        yield 0, size
        return
    try:
        while end < size:
            start = file.seek(end, os.SEEK_DATA)
            end = file.seek(start, os.SEEK_HOLE)
            yield start, end
    except OSError as error:
        if error.errno != errno.ENXIO:  # no data from here on
            raise
