"""A model folder's tokenizer, chat template and stop tokens."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ngm_onnx.errors import NgmError
from ngm_onnx.folders import read_config
from ngm_onnx.text.fields import Message
from ngm_onnx.text.template import ChatTemplate
from ngm_onnx.text.tokens import load_tokenizer

Prompt = str | Sequence[int] | Sequence[Message]
"""Text, token ids, or chat messages with a role and content."""

_OBEY_ADD_BOS_TOKEN = ("Llama", "CodeLlama", "Gemma", "Cohere", "GPTNeoX")
"""The tokenizer classes for which transformers 4 puts that setting in place of tokenizer.json's own rule."""


class Chat:
    def __init__(self, folder: Path) -> None:
        self._folder, self._template = folder, ChatTemplate(folder)
        self.tokenizer = load_tokenizer(folder)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Those of the first config that names any; failing that, the tokenizer's end of text."""
        sections = (
            read_config(self._folder, "generation_config.json"),
            read_config(self._folder, "genai_config.json").get("model"),
            read_config(self._folder, "config.json"),
        )
        named = [section.get("eos_token_id") for section in sections if isinstance(section, dict)]
        ids: Any = next((entry for entry in named if entry is not None), self._special_ids("eos_token"))
        return frozenset(ids if isinstance(ids, list) else [ids])

    @cached_property
    def start_ids(self) -> list[int]:
        """The token that the tokenizer puts before a text, if any: such a model needs it in every window."""
        plain, marked = (self.tokenize("a", add_special_tokens=special) for special in (False, True))
        return marked[:1] if marked[:1] != plain[:1] else []

    def is_templated(self, prompt: Prompt, raw: bool) -> bool:
        """Text becomes a user's message, unless it is `raw` or the model has no chat template."""
        if isinstance(prompt, str):
            return not raw and self._template.source is not None
        return len(prompt) > 0 and isinstance(prompt[0], Mapping)

    def encode(self, prompt: Prompt, raw: bool = False) -> list[int]:
        items: Any = prompt
        if self.is_templated(prompt, raw):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(items)
            return self.tokenize(self.render(messages), add_special_tokens=False)
        if isinstance(prompt, str):
            return self.tokenize(prompt, add_special_tokens=True)
        return [int(item) for item in items]

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise NgmError(f"the prompt is not valid UTF-8 at character {error.start}") from error
        config = self._template.config
        family = str(config.get("tokenizer_class")).partition("Tokenizer")[0]
        if not (add_special_tokens and "add_bos_token" in config and family in _OBEY_ADD_BOS_TOKEN):
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        start, end = (
            self._special_ids(name) if config.get(f"add_{name}") else []
            for name in ("bos_token", "eos_token")
        )
        return [*start, *self.tokenizer.encode(text, add_special_tokens=False).ids, *end]

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """The messages, and the start of the assistant's turn."""
        if self._template.source is None:
            raise NgmError("the model has no chat template; give it text in place of messages")
        try:
            return self._template.render(messages, variables | {"add_generation_prompt": True})
        except ValueError as error:
            raise NgmError(f"{error}; --raw skips it") from error

    def _special_ids(self, name: str) -> list[int]:
        """The id of a token such as `bos_token`, if there is one."""
        token = self._template.special_tokens.get(name)
        id_ = self.tokenizer.token_to_id(token) if token else None
        return [] if id_ is None else [id_]
