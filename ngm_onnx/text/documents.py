"""The one reader of a user's texts: plain files, JSON Lines, gzip and folders."""

import gzip
import io
import json
import logging
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ngm_onnx.errors import NgmError
from ngm_onnx.folders import MARKER, StrPath

MAX_FILE_BYTES = 1 << 30
"""Of one plain text file. A JSON Lines file is streamed, and may have any size."""
MAX_LINE_BYTES = 64 << 20
MAX_GZIP_RATIO = 200

_GZIP_BYTES_AT_ANY_RATIO = 16 << 20
_BLOCK_BYTES = 1 << 20
_USUAL_FIELDS = (
    ("text",),
    ("content",),
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "canonical_solution"),
    ("messages",),
)


class Document(NamedTuple):
    """A text, and where it came from: `path`, or `path:line` in JSON Lines."""

    name: str
    text: str


class _NotText(NgmError):
    """Stops the reading of a named file; in a folder, the file is skipped."""


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """One path or several, as a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def read_documents(
    paths: StrPath | Iterable[StrPath],
    fields: Sequence[str] | None = None,
    *,
    skipped: list[str] | None = None,
) -> Iterator[Document]:
    """Yield each plain file, and each line of a JSON Lines file, as a document.

    `fields` of a JSON line are joined by a newline. What is passed over in a folder is logged as a
    warning, and added to `skipped` with its reason.
    """
    roots = as_paths(paths)
    if missing := [str(root) for root in roots if not root.exists()]:
        raise NgmError(f"no such file or folder: {', '.join(missing)}")
    skipped = [] if skipped is None else skipped
    for root in roots:
        if not root.is_dir():
            yield from _read_file(root, fields)
            continue
        for path in _walk(root, skipped):
            try:
                yield from _read_file(path, fields)
            except _NotText as error:
                skipped.append(str(error))
    if skipped:
        lines = [repr(reason)[1:-1] for reason in skipped[:10]] + ["..."] * (len(skipped) > 10)
        logging.getLogger(__name__).warning("skipped %d:\n  %s", len(skipped), "\n  ".join(lines))


def _walk(folder: Path, skipped: list[str]) -> Iterator[Path]:
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith("."):
            skipped.append(f"{path} is hidden")
        elif path.is_file():
            yield path
        elif path.is_symlink() or not path.is_dir():
            skipped.append(f"{path} is a link to a folder, or no regular file")
        elif path.name in ("__pycache__", "node_modules") or any(
            (path / name).exists() for name in (MARKER, "pyvenv.cfg")
        ):
            skipped.append(f"{path} holds generated files")
        else:
            yield from _walk(path, skipped)


def _read_file(path: Path, fields: Sequence[str] | None) -> Iterator[Document]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix in (".jsonl", ".ndjson") or (fields and suffix == ".json"):
            yield from _read_json_lines(path, fields)
        else:
            yield Document(str(path), _read_plain(path))
    except (OSError, EOFError, zlib.error) as error:
        raise NgmError(f"cannot read {path}: {error}") from error


def _blocks(path: Path) -> Iterator[bytes]:
    """The file's bytes, unpacked, with every line ending as a line feed."""
    packed = path.suffix.lower() == ".gz"
    with path.open("rb") as raw:
        # Latin-1 keeps each byte as it is, so that a bad one can be placed when its line is decoded.
        stream = io.TextIOWrapper(gzip.GzipFile(fileobj=raw) if packed else raw, encoding="latin-1")
        size = 0
        with stream:
            while block := stream.read(_BLOCK_BYTES).encode("latin-1"):
                if not size and b"\0" in block:
                    raise _NotText(f"{path} is binary or UTF-16, not UTF-8 text")
                size += len(block)
                if packed and size > max(_GZIP_BYTES_AT_ANY_RATIO, MAX_GZIP_RATIO * raw.tell()):
                    raise NgmError(f"{path} unpacks to over {MAX_GZIP_RATIO} times its size; unpack it first")
                yield block


def _not_utf8(path: Path, error: UnicodeDecodeError, first_line: int = 1) -> str:
    line = first_line + error.object.count(b"\n", 0, error.start)
    return f"{path}, line {line}: byte {error.object[error.start]:#x} is not UTF-8; save the file as UTF-8"


def _read_plain(path: Path) -> str:
    content, size = bytearray(), path.stat().st_size
    for block in _blocks(path):
        content += block
        if max(len(content), size) > MAX_FILE_BYTES:
            raise NgmError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes for one text; split it")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _NotText(_not_utf8(path, error)) from error


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    number, rest = 1, b""
    for block in _blocks(path):
        first, *others = block.split(b"\n")
        if len(rest) + len(first) > MAX_LINE_BYTES:
            raise NgmError(f"{path}, line {number}: over the limit of {MAX_LINE_BYTES:,} bytes for one line")
        *whole, rest = rest + first, *others
        yield from enumerate(whole, number)
        number += len(whole)
    yield number, rest


def _read_json_lines(path: Path, fields: Sequence[str] | None) -> Iterator[Document]:
    first = None
    for number, raw in _lines(path):
        try:
            if not (line := raw.decode("utf-8-sig")).strip():
                continue
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError("not a JSON object")
            chosen = fields or _usual_fields(record)
            if chosen != (first := first or chosen):
                raise ValueError(
                    f"the text is in {list(chosen)} here, but was in {list(first)}; give --field"
                )
            if missing := [field for field in chosen if field not in record]:
                raise ValueError(f"no field {missing[0]!r}; choose with --field from {list(record)}")
            text = "\n".join(part for field in chosen for part in _texts_in(record[field], field))
            text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        except UnicodeDecodeError as error:
            raise NgmError(_not_utf8(path, error, number)) from error
        except json.JSONDecodeError as error:
            raise NgmError(
                f"{path}, line {number}, column {error.colno}: not one JSON object a line ({error.msg})"
            ) from error
        except (ValueError, RecursionError) as error:
            raise NgmError(f"{path}, line {number}: {error}") from error
        yield Document(f"{path}:{number}", text)


def _usual_fields(record: dict[str, Any]) -> Sequence[str]:
    for fields in _USUAL_FIELDS:
        if all(field in record for field in fields):
            return fields
    strings = [field for field, value in record.items() if isinstance(value, str)]
    if len(strings) != 1 or any(isinstance(value, list | dict) for value in record.values()):
        raise ValueError(f"cannot tell which fields hold the text; choose with --field from {list(record)}")
    return strings


def _texts_in(value: Any, field: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item, field)
    elif isinstance(value, dict):
        if "content" not in value:
            raise ValueError(f"the field {field!r} holds an object that is no chat message")
        yield from _texts_in(value["content"], field)
    elif value is not None:
        yield value if isinstance(value, str) else json.dumps(value)
