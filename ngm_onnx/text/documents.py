"""The one reader of a user's texts: files of any format that we know, and folders."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ngm_onnx.errors import NgmError, naming_extras
from ngm_onnx.folders import StrPath
from ngm_onnx.text import markup, records, rich
from ngm_onnx.text.fields import NO_TEXT_FIELD, Render, contents
from ngm_onnx.text.files import Document, read_text, suffix_of
from ngm_onnx.text.secrets import secret_in
from ngm_onnx.text.skips import Skip, Unreadable, describe
from ngm_onnx.text.template import conversation_renderer
from ngm_onnx.text.walk import Source, find_files


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """One path or several, as a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def read_documents(
    paths: StrPath | Iterable[StrPath],
    fields: Sequence[str] | None = None,
    *,
    tokenizer: StrPath | None = None,
    verbatim: bool = False,
    skipped: list[str] | None = None,
) -> Iterator[Document]:
    """Yield each file, or each record of a JSON, CSV or Parquet file, as a document.

    `fields` of a record are joined by a newline. Chat messages go through the template of `tokenizer`: a
    model, a folder or a Hub id. `verbatim` keeps markup and base64. What is left out is logged as a
    warning, and added to `skipped` with its reason.
    """
    render = contents if tokenizer is None else conversation_renderer(tokenizer)
    reader = Reader(fields, verbatim, [] if skipped is None else skipped, render)
    with reader.finding(as_paths(paths)) as sources:
        for source in sources:
            yield from reader.read(source)


@dataclass
class Reader:
    fields: Sequence[str] | None
    verbatim: bool
    skips: list[str] = field(default_factory=list)
    render: Render = contents
    field_was_read: bool = False

    @contextmanager
    def finding(self, paths: Sequence[Path]) -> Iterator[list[Source]]:
        """The files to `read`. At the end, what was left out is logged."""
        with naming_extras():
            sources = find_files(paths, self.skips)
            try:
                if self.fields and not any(self.has_records(source.path) for source in sources):
                    suffixes = ", ".join(records.SUFFIXES)
                    raise NgmError(f"--field is for {suffixes} files, and there is none here")
                yield sources
                self.check_field_was_read()
            finally:
                if self.skips:
                    logging.getLogger(__name__).warning("%s", describe(self.skips))

    def check_field_was_read(self) -> None:
        if self.fields and not self.field_was_read:
            raise NgmError(f"no record with --field {','.join(self.fields)} could be read")

    def has_records(self, path: Path) -> bool:
        if self.verbatim and not self.fields and suffix_of(path) in (".json", *records.TABLES):
            return False
        return suffix_of(path) in records.SUFFIXES

    def read(self, source: Source) -> Iterator[Document]:
        documents = self._documents(source.path) if source.named else self._all_or_none(source.path)
        if documents is None:
            return
        is_empty, has_records = True, self.has_records(source.path)
        for name, text in documents:
            is_empty = False
            if not source.named and (secret := secret_in(text)):
                self.skips.append(Skip(f"{name} holds {secret}", "credentials"))
                continue
            kept = text if self.verbatim else markup.without_base64(text)
            if cut := len(text) - len(kept):
                self.skips.append(Skip(f"{name}: {cut:,} characters of base64; the rest is taken", "base64"))
            self.field_was_read |= has_records
            yield Document(name, kept)
        if is_empty:
            self.skips.append(Skip(f"{source.path} has no record with text in it", NO_TEXT_FIELD))

    def _all_or_none(self, path: Path) -> Iterable[Document] | None:
        try:
            if not self.has_records(path):
                return list(self._documents(path))
            for _ in self._documents(path):  # a trial, since the records may be too many to hold
                pass
            return self._documents(path)
        except Unreadable as error:
            self.skips.append(Skip(str(error), error.reason))
        except ModuleNotFoundError as error:
            if suffix_of(path) not in (*rich.READERS, ".parquet"):
                raise
            self.skips.append(Skip(f"{path} needs {error.name}", "needs the 'documents' extra"))
        return None

    def _documents(self, path: Path) -> Iterator[Document]:
        suffix = suffix_of(path)
        if self.has_records(path):
            yield from records.read_records(path, self.fields, self.render)
        elif suffix in (rich.BINARY if self.verbatim else rich.READERS):
            yield Document(str(path), rich.read_rich(path))
        else:
            markup.refuse_office_file(path)
            text = read_text(path)
            if not self.verbatim:
                markup.refuse_markup(path, text)
            yield Document(str(path), text)
