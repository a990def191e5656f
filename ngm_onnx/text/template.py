"""A tokenizer's chat template, rendered as transformers does."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from ngm_onnx.errors import first_line, refusing
from ngm_onnx.folders import StrPath, read_config
from ngm_onnx.text.fields import Message, Render, contents
from ngm_onnx.text.tokens import find_tokenizer

_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json")


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        self._folder, self.config = folder, read_config(folder, "tokenizer_config.json")
        stored = self.config | read_config(folder, "special_tokens_map.json")
        tokens = {
            name: entry.get("content") if isinstance(entry, dict) else entry for name, entry in stored.items()
        }
        self.special_tokens = {
            name: token
            for name, token in tokens.items()
            if name.endswith("_token") and isinstance(token, str)
        }
        """Such as `bos_token`. One that is null is left undefined, and so renders as nothing."""

    @functools.cached_property
    def source(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").is_file():
            return path.read_text(encoding="utf-8-sig")
        template = (read_config(self._folder, "chat_template.json") | self.config).get("chat_template")
        if isinstance(template, list):
            return next((entry["template"] for entry in template if entry["name"] == "default"), None)
        return template

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Raises a ValueError, to which the caller adds the place or the way out."""
        try:
            defaults = {"tools": None, "documents": None, **self.special_tokens}
            return self._compiled.render({**defaults, **variables}, messages=messages)
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the chat template failed: {first_line(error)}") from error

    @functools.cached_property
    def _compiled(self) -> Any:
        """In a sandbox, with the names that transformers offers a template."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        environment.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )
        # This tag only marks the assistant's text for training.
        source = re.sub(
            r"(\{%-?\s*)(end)?generation\b",
            lambda m: m[1] + ("endif" if m[2] else "if true"),
            self.source or "",
        )
        return environment.from_string(source)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def conversation_renderer(tokenizer: StrPath) -> Render:
    """Renders a finished conversation. The template is looked for only once there is one to render."""
    find = functools.cache(lambda: ChatTemplate(_folder_of(tokenizer)))

    def render(messages: Sequence[Message]) -> str:
        template = find()
        if not template.source:
            return contents(messages)
        return template.render(messages, {"add_generation_prompt": False})

    return render


def _folder_of(tokenizer: StrPath) -> Path:
    """For a Hub id, the template's files are downloaded beside its tokenizer.json."""
    folder = find_tokenizer(tokenizer).parent
    if not Path(tokenizer).exists():
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        for name in _FILES:
            with refusing(f"the Hub gave no {name} for {tokenizer}"), contextlib.suppress(EntryNotFoundError):
                hf_hub_download(str(tokenizer), name)
    return folder
