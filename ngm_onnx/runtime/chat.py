"""A model folder's tokenizer, chat template and stop tokens."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from ngm_onnx.decoder.files import ModelFiles, dig
from ngm_onnx.errors import NgmError, first_line
from ngm_onnx.text.tokens import Tokenizer, load_tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages with a role and content."""


class Chat:
    def __init__(self, files: ModelFiles) -> None:
        self._files, self._config = files, files.config("tokenizer_config.json")
        self.tokenizer = load_tokenizer(files.folder)
        stored = self._config | files.config("special_tokens_map.json")
        self._special = {
            name: dig(token, "content") or token for name, token in stored.items() if name.endswith("_token")
        }

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Those of the first config that names any; failing that, the tokenizer's end of text."""
        config = self._files.config
        sections = (
            config("generation_config.json"),
            config("genai_config.json").get("model"),
            config("config.json"),
        )
        named = [dig(section, "eos_token_id") for section in sections]
        named.append(self.tokenizer.token_to_id(str(self._special.get("eos_token"))))
        ids: Any = next((entry for entry in named if entry is not None), [])
        return frozenset(ids if isinstance(ids, list) else [ids])

    def encode(self, prompt: Prompt, raw: bool = False) -> list[int]:
        """Text becomes a user's message, unless it is `raw` or the model has no chat template."""
        if isinstance(prompt, str):
            if raw or self._template is None:
                return self._tokenize(prompt, add_special_tokens=True)
            prompt = [{"role": "user", "content": prompt}]
        items: list[Any] = list(prompt)
        if items and isinstance(items[0], Mapping):
            return self._tokenize(self.render(items), add_special_tokens=False)
        return [int(item) for item in items]

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise NgmError(f"the prompt is not valid UTF-8 at character {error.start}") from error
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    @cached_property
    def _template(self) -> str | None:
        if (path := self._files.folder / "chat_template.jinja").is_file():
            return path.read_text(encoding="utf-8-sig")
        template = (self._files.config("chat_template.json") | self._config).get("chat_template")
        if isinstance(template, list):
            return next((entry["template"] for entry in template if entry["name"] == "default"), None)
        return template

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """In a sandbox, with the names that transformers offers a template."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if self._template is None:
            raise NgmError("the model has no chat template; give it text in place of messages")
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
            r"(\{%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), self._template
        )
        try:
            return environment.from_string(source).render(
                {"tools": None, "documents": None} | self._special | variables,
                messages=messages,
                add_generation_prompt=True,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise NgmError(f"the chat template failed: {first_line(error)}; --raw skips it") from error


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class TextStream:
    """Turns tokens into text as they come. It holds back half a character, or half a stop text."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], listener: Callable[[str], object] | None
    ) -> None:
        self._decode, self._stops, self._listener = (
            tokenizer.decode,
            [stop for stop in stops if stop],
            listener,
        )
        self._ids: list[int] = []
        self._text, self._sent = "", 0
        self._lead = self._decoded = 0
        """A token decodes by its neighbours, so the last piece's tokens are decoded again as a lead."""

    def add(self, token: int) -> bool:
        """Returns whether the text has reached a stop text, at which it is then cut."""
        self._ids.append(token)
        if not (self._stops or self._listener) or (piece := self._pending()).endswith("\ufffd"):
            return False
        if piece:
            self._text, self._lead, self._decoded = self._text + piece, self._decoded, len(self._ids)
        if found := [at for stop in self._stops if (at := self._text.find(stop, self._sent)) >= 0]:
            self._text = self._text[: min(found)]
            return True
        self._send(len(self._text) - max(map(len, self._stops), default=0))
        return False

    def finish(self) -> str:
        self._text += self._pending()
        self._send(len(self._text))
        return self._text

    def _pending(self) -> str:
        lead = self._decode(self._ids[self._lead : self._decoded])
        return self._decode(self._ids[self._lead :])[len(lead) :]

    def _send(self, end: int) -> None:
        if end > self._sent:
            if self._listener:
                self._listener(self._text[self._sent : end])
            self._sent = end
