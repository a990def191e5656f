"""Files that hold many documents, each in the fields of a record: JSON, CSV and Parquet."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ngm_onnx.errors import first_line
from ngm_onnx.text.fields import NO_TEXT_FIELD, NoTextField, Render, choose_fields, join_fields
from ngm_onnx.text.files import Document, read_lines, read_text, suffix_of
from ngm_onnx.text.skips import Unreadable
from ngm_onnx.text.tables import read_table

TABLES = (".csv", ".tsv")
SUFFIXES = (".jsonl", ".ndjson", ".json", *TABLES, ".parquet")

_PARQUET_BATCH_ROWS = 1024

_Numbered = Iterator[tuple[int, Any]]


def read_records(path: Path, fields: Sequence[str] | None, render: Render) -> Iterator[Document]:
    """A document for each record, named by its line, or by its place in an array or a Parquet file."""
    suffix = suffix_of(path)
    records: _Numbered
    if suffix in TABLES:
        unit, records = "line", read_table(path, fields)
    elif suffix == ".parquet":
        unit, records = "row", _parquet(path, fields)
    elif suffix == ".json" and not _starts_with_a_whole_object(path):
        unit, records = "item", _json(path)
    else:
        unit, records = "line", _json_lines(path)
    first = None
    for number, record in records:
        try:
            if not isinstance(record, dict):
                raise ValueError("not a JSON object")
            if "json" in suffix:  # the others have chosen their columns already
                chosen = choose_fields(record, fields)
                if chosen != (first := first or chosen):
                    raise ValueError(
                        f"the text is in {list(chosen)} here, but was in {list(first)}; give --field"
                    )
                record = {field: record[field] for field in chosen}
            text = join_fields(record, render)
        except NoTextField as error:
            raise Unreadable(f"{path}, {unit} {number}: {error}", NO_TEXT_FIELD) from error
        except (ValueError, RecursionError) as error:
            raise Unreadable(f"{path}, {unit} {number}: {error}") from error
        yield Document(f"{path}:{number}", text)


def _starts_with_a_whole_object(path: Path) -> bool:
    """Data sets often call their JSON Lines .json."""
    try:
        return all(isinstance(record, dict) for _, record in itertools.islice(_json_lines(path), 1))
    except Unreadable:
        return False


def _json_lines(path: Path) -> _Numbered:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield number, _parse(line, path, number, "one JSON object a line")


def _json(path: Path) -> _Numbered:
    content = _parse(read_text(path), path, 1, "JSON")
    yield from enumerate(content if isinstance(content, list) else [content], 1)


def _parse(text: str, path: Path, line: int, expected: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise Unreadable(f"{path}, {place}: not {expected} ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{path}, line {line}: {error}") from error


def _parquet(path: Path, fields: Sequence[str] | None) -> _Numbered:
    import pyarrow.parquet

    def example(kind: Any) -> object:
        return [] if pyarrow.types.is_nested(kind) else "" if "string" in str(kind) else 0

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            typical_row = {column.name: example(column.type) for column in file.schema_arrow}
            chosen = choose_fields(typical_row, fields)
            batches = file.iter_batches(_PARQUET_BATCH_ROWS, columns=list(chosen))
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield number, {field: row[field] for field in chosen}
    except NoTextField as error:
        raise Unreadable(f"{path}: {error}", NO_TEXT_FIELD) from error
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise Unreadable(f"cannot read {path} as Parquet: {first_line(error)}") from error
