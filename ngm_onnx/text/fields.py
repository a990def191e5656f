"""Which fields of a record hold its text, and how their values become one text."""

import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]
Render = Callable[[Sequence[Message]], str]
"""Turns a conversation into text."""

USUAL_FIELDS = (
    ("text",),
    ("content",),
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "canonical_solution"),
    ("messages",),
)
NO_TEXT_FIELD = "no text field"
"""The reason for which a file of records is most often skipped."""


class NoTextField(ValueError):
    def __init__(self, wanted: Sequence[str] | None, present: Collection[str]) -> None:
        missing = next((field for field in wanted or () if field not in present), None)
        problem = f"no field {missing!r}" if missing else "cannot tell which fields hold the text"
        super().__init__(f"{problem}; choose with --field from {list(present)}")


def choose_fields(record: Mapping[str, Any], wanted: Sequence[str] | None) -> Sequence[str]:
    for fields in [wanted] if wanted else USUAL_FIELDS:
        if all(field in record for field in fields):
            return fields
    strings = [field for field, value in record.items() if isinstance(value, str)]
    if wanted or len(strings) != 1 or any(isinstance(value, list | dict) for value in record.values()):
        raise NoTextField(wanted, record)
    return strings


def join_fields(values: Mapping[str, Any], render: Render) -> str:
    """The values, one to a line. Messages that follow one another make one conversation."""
    items = [item for field, value in values.items() for item in _items(value, field)]
    parts: list[Any] = []
    for are_messages, run in itertools.groupby(items, lambda item: isinstance(item, dict)):
        alike = list(run)
        parts += [render(alike)] if are_messages else alike
    text = "\n".join(parts)
    text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    return text


def contents(messages: Sequence[Message]) -> str:
    """A conversation as text, where there is no chat template."""
    return "\n".join(message["content"] for message in messages if message["content"])


def _items(value: Any, field: str) -> Iterator[Any]:
    """Strings, and chat messages whose content is a string."""
    if isinstance(value, list):
        for item in value:
            yield from _items(item, field)
    elif isinstance(value, dict):
        yield _message(value, field) if value.get("role") else _content(value, field)
    elif isinstance(value, bytes):
        raise ValueError(f"the field {field!r} holds bytes, not text")
    elif not (value is None or (isinstance(value, float) and math.isnan(value))):
        yield json.dumps(value) if isinstance(value, bool) else str(value)


def _message(value: dict[str, Any], field: str) -> Message:
    stated = {key: entry for key, entry in value.items() if entry is not None}  # Parquet fills in the rest
    return stated | {"content": _content(value, field)}


def _content(message: dict[str, Any], field: str) -> str:
    """Of content in typed parts, the text is taken, and pictures and sounds are not."""
    if "content" not in message and "tool_calls" not in message:
        raise ValueError(f"the field {field!r} holds an object that is no chat message")
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) and "type" in part else part for part in parts]
    return join_fields({field: texts}, contents)
