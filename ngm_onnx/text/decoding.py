"""Ids as text, when they are only a part of one.

Two things go wrong if such ids are decoded alone. A SentencePiece-style decoder drops their first space.
And where they are cut inside a character, a decoder that falls back to bytes spoils its neighbours too.
"""

import itertools
import re
from collections.abc import Callable, Sequence

from ngm_onnx.text.tokens import Tokenizer, encode

_BROKEN = "\ufffd"
_MOST_TOKENS_CUT = 3
"""A character has up to four bytes, and each may be a token."""

_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}))
}
"""How a byte-level vocabulary spells its bytes."""


def decode(tokenizer: Tokenizer, ids: list[int], *, inside: bool = False) -> str:
    """The whole characters that ids spell. `inside` says that text comes before them."""
    lead = encode(tokenizer, "a") if inside else []
    start = len(tokenizer.decode(lead, skip_special_tokens=False))

    def without(head: int, tail: int) -> str:
        return tokenizer.decode(lead + ids[head : len(ids) - tail], skip_special_tokens=False)[start:]

    text = without(0, 0)
    if _BROKEN in (text[:1], text[-1:]):
        cuts = itertools.product(range(min(_MOST_TOKENS_CUT, len(ids)) + 1), repeat=2)
        text = max((without(head, tail).strip(_BROKEN) for head, tail in cuts), key=_whole_characters)
    return text


def _whole_characters(text: str) -> int:
    return len(text) - text.count(_BROKEN)


def spell_token(tokenizer: Tokenizer, id_: int) -> str:
    """One token's text with its space. A byte that is only a part of a character is written as <0xE7>."""
    if _BROKEN not in tokenizer.decode([id_], skip_special_tokens=False):
        return decode(tokenizer, [id_], inside=True)
    token = tokenizer.id_to_token(id_)
    if not set(token) <= _BYTE_OF_LETTER.keys():
        return token
    text = bytes(_BYTE_OF_LETTER[letter] for letter in token).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"<0x{ord(byte[0]) & 0xFF:02X}>", text)


class TextStream:
    """Turns tokens into text as they come. It holds back half a character, or half a stop text.

    `after` holds the ids that the text continues. The tokenizers library's own DecodeStream raises an error
    at a stray byte, which a model is free to write, and cannot give up what it holds back at the end.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        listener: Callable[[str], object] | None,
        after: Sequence[int] = (),
    ) -> None:
        self._decode, self._listener = tokenizer.decode, listener
        self._stops = [stop for stop in stops if stop]
        self._text, self._sent = "", 0
        ends = range(len(after), max(len(after) - _MOST_TOKENS_CUT, 0) - 1, -1)
        whole = next((end for end in ends if not self._decode(after[:end]).endswith(_BROKEN)), len(after))
        self._lead = list(after[:whole])
        """A token decodes by its neighbours, so the last piece's tokens are decoded again as a lead."""
        self._held = list(after[whole:])

    def add(self, token: int) -> bool:
        """Returns whether the text has reached a stop text, at which it is then cut."""
        self._held.append(token)
        piece = self._held_text()
        if not piece or piece.endswith(_BROKEN):
            return False
        self._lead, self._held = self._held, []
        if self._append(piece):
            return True
        self._send(len(self._text) - max(map(len, self._stops), default=0))
        return False

    def finish(self) -> str:
        """The whole text, without a last character that is only begun."""
        self._append(self._held_text().rstrip(_BROKEN))
        self._send(len(self._text))
        return self._text

    def _held_text(self) -> str:
        lead, text = self._decode(self._lead), self._decode(self._lead + self._held)
        # A stray byte spoils the bytes before it, which were a character and have been sent.
        spoiled = _BROKEN in text and not text.startswith(lead)
        return self._decode(self._held) if spoiled else text[len(lead) :]

    def _append(self, piece: str) -> bool:
        self._text += piece
        found = [at for stop in self._stops if (at := self._text.find(stop, self._sent)) >= 0]
        if found:
            self._text = self._text[: min(found)]
        return bool(found)

    def _send(self, end: int) -> None:
        if end > self._sent:
            if self._listener:
                self._listener(self._text[self._sent : end])
            self._sent = end
