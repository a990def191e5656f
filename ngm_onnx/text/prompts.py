"""A file of prompts: one to a line, or one to a record."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ngm_onnx.errors import NgmError, naming_extras
from ngm_onnx.text import markup, records, rich
from ngm_onnx.text.fields import NO_TEXT_FIELD, Message, contents
from ngm_onnx.text.files import read_lines, suffix_of
from ngm_onnx.text.skips import Unreadable

_USUAL_FIELDS = ("prompt", "question", "messages")
"""They come first, since the fields that make a record's text would take in its answer too."""

Named = tuple[str, str | list[Message]]
"""`path:number`, and a text or a conversation."""


def read_prompts(path: Path, fields: Sequence[str] | None = None) -> list[Named]:
    """Blank ones are left out. A conversation loses the answers at its end."""
    if not path.is_file():
        raise NgmError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    markup.refuse_office_file(path)
    if suffix_of(path) in records.SUFFIXES:
        with naming_extras():
            prompts = list(_records(path, fields or _usual_field(path)))
    elif fields:
        raise NgmError(f"--field is for {', '.join(records.SUFFIXES)} files; {path} is read line by line")
    elif suffix_of(path) in rich.READERS:
        raise NgmError(f"{path} is a document; give a text file with one prompt on each line, or JSON Lines")
    else:
        prompts = [(f"{path}:{number}", line.strip()) for number, line in enumerate(read_lines(path), 1)]
    if not (prompts := [(name, prompt) for name, prompt in prompts if prompt]):
        raise NgmError(f"{path} has no prompts")
    return prompts


def _usual_field(path: Path) -> list[str] | None:
    for field in _USUAL_FIELDS:
        try:
            with suppress(StopIteration):
                next(records.read_records(path, [field], contents))
            return [field]
        except Unreadable as error:
            if error.reason != NO_TEXT_FIELD:
                raise
    return None


def _records(path: Path, fields: Sequence[str] | None) -> Iterator[Named]:
    conversations: list[list[Message]] = []

    def set_aside(messages: Sequence[Message]) -> str:
        conversations.append(list(messages))
        return ""

    for name, text in records.read_records(path, fields, set_aside):
        if not conversations:
            yield name, text if text.strip() else ""
            continue
        messages = conversations.pop()
        if text or conversations:
            raise NgmError(f"{name} has both chat messages and text; choose one with --field")
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        yield name, messages
