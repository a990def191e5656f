"""The ids of a phrase that stands anywhere in a text.

A SentencePiece-style tokenizer puts a space before a text, and so does ByteLevel with `add_prefix_space`.
That is right for a whole document, and wrong for a phrase that has its own space, or none before it.
"""

from ngm_onnx.text.tokens import Tokenizer, encode

_LEADS = ("a\n", "a0")
"""Texts to put before a phrase. Whatever it starts with, one of them shares no token with it."""


def adds_space(tokenizer: Tokenizer) -> bool:
    return encode(tokenizer, "a") != encode_inside(tokenizer, "a")


def encode_inside(tokenizer: Tokenizer, text: str) -> list[int]:
    """A text's ids where other text comes before it, so with no space added."""
    for lead in _LEADS:
        before, ids = encode(tokenizer, lead), encode(tokenizer, lead + text)
        if ids[: len(before)] == before:
            return ids[len(before) :]
    return encode(tokenizer, text)


def spaced_and_bare(tokenizer: Tokenizer, text: str) -> list[list[int]]:
    """For a tokenizer that adds a space: a phrase's ids with it and without. No occurrence matches both."""
    spaced, bare = encode(tokenizer, text), encode_inside(tokenizer, text)
    return [bare] if text.startswith(" ") or ends_with(spaced, bare) else [spaced, bare]


def ends_with(ids: list[int], end: list[int]) -> bool:
    return ids[len(ids) - len(end) :] == end
