"""CSV and TSV as spreadsheets save them: any of the usual separators, and a title above the header."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ngm_onnx.text import files
from ngm_onnx.text.fields import NO_TEXT_FIELD, USUAL_FIELDS, NoTextField
from ngm_onnx.text.skips import Unreadable

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_LINES_TO_THE_HEADER = 50
_REMARKS = ("#", "sep=", "```")
_FOOTERS = ("total", "grand total", "```")


class _Header(NamedTuple):
    last_line: int
    cells: list[str]
    separator: str
    columns: dict[str, int]
    """Where each field that holds the text is."""


def read_table(path: Path, fields: Sequence[str] | None) -> Iterator[tuple[int, dict[str, str]]]:
    """The line on which each row starts, and its cells in those fields."""
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE_BYTES))
    lines = (line + "\n" for line in files.read_lines(path))
    top = list(itertools.islice(lines, _LINES_TO_THE_HEADER))
    header = _find_header(path, top, fields)
    names = _names(header.cells)
    rows = csv.reader(
        itertools.chain(top[header.last_line :], lines),
        delimiter=header.separator,
        skipinitialspace=len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]),
        strict=True,
    )
    line = header.last_line + 1
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"more cells than the header's {len(names)}")
            values = {field: cell for field, at in header.columns.items() for cell in cells[at : at + 1]}
            is_footer = _name("".join(values.values())) in _FOOTERS
            if any(cell.strip() for cell in values.values()) and not is_footer and _names(cells) != names:
                yield line, {field: cell for field, cell in values.items() if cell}
            line = header.last_line + rows.line_num + 1
    except csv.Error as error:
        raise Unreadable(
            f"{path}, line {line}: {error}; a cell that holds a separator or a quote must be in quotes, "
            "with its own quotes doubled"
        ) from error


def _find_header(path: Path, top: list[str], fields: Sequence[str] | None) -> _Header:
    """The separator is the one that gives a header with the fields in it; then the first, and the widest."""
    candidates = [header for separator in _SEPARATORS for header in _headers(top, separator, fields)]
    if not candidates:
        raise Unreadable(f"{path} has no header row", NO_TEXT_FIELD)
    header = max(
        candidates, key=lambda it: (bool(it.columns), len(it.cells) > 1, -it.last_line, len(it.cells))
    )
    names = _names(header.cells)
    if not header.columns:
        present = [cell.strip() for cell in header.cells if cell.strip()]
        raise Unreadable(f"{path}: {NoTextField(fields, present)}", NO_TEXT_FIELD)
    if any(names.count(names[at]) > 1 for at in header.columns.values()):
        raise Unreadable(f"{path}, line {header.last_line}: two columns have the text's name")
    # With one column there is no telling which characters its writer would have quoted.
    return header if len(header.cells) > 1 else header._replace(separator=_NO_SEPARATOR)


def _headers(top: list[str], separator: str, fields: Sequence[str] | None) -> Iterator[_Header]:
    """The rows that may be the header, down to the first full one. Titles have one cell, or gaps."""
    rows, is_first = csv.reader(top, delimiter=separator), True
    for cells in rows:
        names = _names(cells)
        columns = _columns(names, fields)
        if not names or (names[0].startswith(_REMARKS) and not columns):
            continue
        if is_first or len(names) > 1:  # further down, a lone cell that reads "text" is some text
            yield _Header(rows.line_num, cells, separator, columns)
        if len(names) > 1 and all(names[1:]):
            return
        is_first = False


def _columns(names: list[str], fields: Sequence[str] | None) -> dict[str, int]:
    for choice in [fields] if fields else USUAL_FIELDS:
        if all(_name(field) in names for field in choice):
            return {field: names.index(_name(field)) for field in choice}
    return {}


def _names(cells: list[str]) -> list[str]:
    """Without the empty cells that pad a row's end."""
    names = [_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _name(cell: str) -> str:
    return " ".join(cell.split()).strip('"').casefold()
