"""A file's text, whole or by the line: UTF-8, perhaps gzipped, and within limits."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ngm_onnx.text.skips import Unreadable

MAX_FILE_BYTES = 1 << 30
"""Of a file that is read whole. One that is read by the line may have any size."""
MAX_LINE_BYTES = 64 << 20
MAX_GZIP_RATIO = 200

_GZIP_BYTES_AT_ANY_RATIO = 16 << 20
_BLOCK_BYTES = 1 << 20
_RECORD_NUMBER = re.compile(r":\d+\Z")


class Document(NamedTuple):
    """A text, and where it came from: `path`, or `path:number` for a record."""

    name: str
    text: str


def file_of(name: str) -> str:
    """The path in a document's name."""
    return _RECORD_NUMBER.sub("", name)


def suffix_of(path: Path) -> str:
    """In lower case, and without .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> str:
    content = bytearray()
    for block in _blocks(path):
        content += block
        check_size(path, max(len(content), path.stat().st_size))
    return _decode(content, path)


def check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Unreadable(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes for one text; split it")


def read_lines(path: Path) -> Iterator[str]:
    """Without their line feeds."""
    number, rest = 1, b""
    for block in _blocks(path):
        first, *others = block.split(b"\n")
        if len(rest) + len(first) > MAX_LINE_BYTES:
            raise Unreadable(
                f"{path}, line {number}: over the limit of {MAX_LINE_BYTES:,} bytes for one line"
            )
        *whole, rest = rest + first, *others
        for line in whole:
            yield _decode(line, path, number)
            number += 1
    yield _decode(rest, path, number)


def _blocks(path: Path) -> Iterator[bytes]:
    """The file's bytes, unpacked, with every line ending as a line feed."""
    packed, size = path.suffix.lower() == ".gz", 0
    try:
        # Latin-1 keeps each byte as it is, so that a bad one can be placed when its line is decoded.
        with (
            path.open("rb") as raw,
            io.TextIOWrapper(gzip.GzipFile(fileobj=raw) if packed else raw, encoding="latin-1") as stream,
        ):
            while block := stream.read(_BLOCK_BYTES).encode("latin-1"):
                if not size and b"\0" in block:
                    raise Unreadable(f"{path} is binary or UTF-16, not UTF-8 text", "not text")
                size += len(block)
                if packed and size > max(_GZIP_BYTES_AT_ANY_RATIO, MAX_GZIP_RATIO * raw.tell()):
                    raise Unreadable(
                        f"{path} unpacks to over {MAX_GZIP_RATIO} times its size; unpack it first"
                    )
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise Unreadable(f"cannot read {path}: {error}") from error


def _decode(content: bytes | bytearray, path: Path, first_line: int = 1) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise Unreadable(
            f"{path}, line {line}: byte {error.object[error.start]:#x} is not UTF-8; save the file as UTF-8",
            "not UTF-8",
        ) from error
