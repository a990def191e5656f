"""Binary search in the suffix array of a reversed corpus.

Each row stands for one position of the corpus. It holds the byte offset at which that position's
context begins, nearest token first; the token just before that offset is the context's follower.
A key is a context or a phrase spelled the same way.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ngm_onnx.corpus import layout

Ids: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]

_SMALLEST_BATCH = 32  # for fewer phrases, numpy's calls cost more than they save
_BATCH = 4096
_GALLOP = 16  # how many times further each look for the end of a key's rows goes


class Suffixes:
    """The two memory-mapped arrays of an index."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.separator = vocab_size
        self.width = layout.token_width(vocab_size)
        self.offsets = np.frombuffer(layout.mapped(folder / layout.ORDER), np.uint32)
        self._rows = self.offsets.data  # gives Python integers, several times faster than numpy does
        self._text = layout.mapped(folder / layout.TOKENS)
        self._words = self._windows(">u4")

    def tokens_at(self, offsets: NDArray[Any] | slice) -> NDArray[np.uint32]:
        """The tokens that begin at these byte offsets."""
        return self._words[offsets] >> (32 - 8 * self.width)

    def followers(self, rows: range) -> NDArray[np.uint32]:
        """The tokens after these rows' contexts, in any order: the separator, at a document's end."""
        if len(rows) == len(self.offsets):  # all of them, which are quicker to read as they lie
            return self.tokens_at(slice(0, len(rows) * self.width, self.width))
        return self.followers_at(slice(rows.start, rows.stop))

    def followers_at(self, rows: NDArray[Any] | slice) -> NDArray[np.uint32]:
        return self.tokens_at(self.offsets[rows] - np.intp(self.width))

    def key(self, ids: Ids) -> bytes:
        """The ids from last to first. One outside the vocabulary matches nothing."""
        width, end = self.width, self.separator
        ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        return b"".join([int(id_ if 0 <= id_ < end else end + 1).to_bytes(width) for id_ in reversed(ids)])

    def find(self, key: bytes) -> range:
        """The rows whose context begins with the key."""
        return self._around(key, self._first_at_or_after(key))

    def longest(self, key: bytes) -> tuple[int, range]:
        """The length in tokens and the rows of the longest beginning of the key that occurs."""
        row = self._first_at_or_after(key)
        length = max(self._shared(key, row - 1), self._shared(key, row))
        return length, self._around(key[: length * self.width], row)

    def widen(self, key: bytes, rows: range) -> tuple[int, range]:
        """As `longest`, for the longest beginning of the key that has more rows than these."""
        length = max(self._shared(key, rows.start - 1), self._shared(key, rows.stop))
        return length, self._around(key[: length * self.width], rows.start)

    def count_each(self, phrases: Sequence[Ids]) -> NDArray[np.int64]:
        """The number of rows of each phrase."""
        lengths = np.array([len(phrase) for phrase in phrases], np.int64)
        together = (lengths > 0) & (lengths * self.width <= layout.PADDING_BYTES)
        together &= together.sum() >= _SMALLEST_BATCH
        counts = np.empty(len(phrases), np.int64)
        for at in np.flatnonzero(~together).tolist():
            counts[at] = len(self.find(self.key(phrases[at])))
        chosen = np.flatnonzero(together)
        for start in range(0, len(chosen), _BATCH):
            batch = chosen[start : start + _BATCH]
            counts[batch] = self._count_together([phrases[at] for at in batch.tolist()], lengths[batch])
        return counts

    def _count_together(self, phrases: list[Ids], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        ids = np.fromiter(chain.from_iterable(map(reversed, phrases)), np.int64)
        ids[(ids < 0) | (ids >= self.separator)] = self.separator + 1
        # The rows of a phrase lie between its key and that key with 1 added to its last token.
        keys = np.zeros((2, len(phrases), lengths.max()), np.int64)
        keys[:, np.arange(lengths.max()) < lengths[:, None]] = ids
        last = (1, np.arange(len(phrases)), lengths - 1)
        keys[last] = np.minimum(keys[last] + 1, self.separator + 1)
        windows = self._windows(f"S{lengths.max() * self.width}")
        spelled = np.frombuffer(layout.spell(keys.ravel(), self.width).tobytes(), windows.dtype)
        rows, span = np.zeros(len(spelled), np.int64), len(self.offsets) + 1
        while half := span // 2:
            rows += half * (windows[self.offsets[rows + (half - 1)]] < spelled)
            span -= half
        return rows[len(phrases) :] - rows[: len(phrases)]

    def _windows(self, dtype: str) -> NDArray[Any]:
        """A view with one value of this type starting at every byte."""
        return np.ndarray(len(self._text) - layout.PADDING_BYTES, dtype, self._text, strides=(1,))

    def _first_at_or_after(self, key: bytes) -> int:
        text, size = self._text, len(key)
        return bisect_left(self._rows, key, key=lambda at: text[at : at + size])

    def _around(self, key: bytes, row: int) -> range:
        """The key's rows, given a row among or beside them. Most matches are rare, so look nearby first."""
        text, size, rows = self._text, len(key), self._rows

        def context(at: int) -> bytes:
            return text[at : at + size]

        before = after = 1
        while before <= row and context(rows[row - before]) == key:
            before *= _GALLOP
        while row + after <= len(rows) and context(rows[row + after - 1]) == key:
            after *= _GALLOP
        return range(
            bisect_left(rows, key, max(row - before + 1, 0), row, key=context),
            bisect_right(rows, key, row, min(row + after - 1, len(rows)), key=context),
        )

    def _shared(self, key: bytes, row: int) -> int:
        """How many tokens the key and a row's context have in common."""
        if not 0 <= row < len(self._rows):
            return 0
        at = self._rows[row]
        context = self._text[at : at + len(key)].ljust(len(key), b"\0")
        differing_bits = (int.from_bytes(key) ^ int.from_bytes(context)).bit_length()
        return (8 * len(key) - differing_bits) // (8 * self.width)
