"""Binary search in the suffix array of one shard's reversed text.

Each row stands for one position of the text. It holds the place at which that position's context begins,
nearest token first; the token just before that place is the context's follower. A key is a context or a
phrase spelled the same way.

A search probes unchecked bytes. It ends between two neighbouring rows that it has probed, and if those two
are sound then so is its result, whatever led it there. So only they are checked.
"""

import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.sections import Section

_GALLOP = 16  # how many times further each look for the end of a key's rows goes


class Suffixes:
    def __init__(
        self, file: mmap.mmap, text: Section, order: Section, width: int, *, rows_hold_bytes: bool
    ) -> None:
        """`file` starts with `text`. In format 1, a row holds a byte's offset and not a token's place."""
        self._file, self._text, self._order, self._width = file, text, order, width
        self.places = (len(text.data) - layout.PADDING_BYTES) // width
        self.rows = range(self.places - 1)
        self._row_width = 4 if rows_hold_bytes else layout.place_width(self.places)
        self._bytes_a_unit = 1 if rows_hold_bytes else width
        self._row_mask = (1 << 8 * self._row_width) - 1
        self._row_words = np.ndarray(len(self.rows), "<u4", order.data, strides=(self._row_width,))
        self._token_words = np.ndarray(
            self.places, ">u2" if width == 2 else ">u4", text.data, strides=(width,)
        )

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        """Those at these places, and so backwards."""
        self._text.check(start * self._width, stop * self._width)
        return self._ids(self._token_words[start:stop])

    def places_of(self, rows: range) -> NDArray[np.intp]:
        self._order.check(rows.start * self._row_width, rows.stop * self._row_width)
        units = self._row_words[rows.start : rows.stop].astype(np.intp)
        units &= self._row_mask
        return units if self._bytes_a_unit == self._width else units // self._width

    def followers(self, rows: range) -> NDArray[Any]:
        """The tokens after these rows' contexts: the separator, at a document's end."""
        places = self.places_of(rows)
        places -= 1
        if self._text.unchecked:
            self._text.check_each(places * self._width, self._width)
        return self._ids(self._token_words[places])

    def locate(self, key: bytes) -> range:
        """No rows, at the spot where the key belongs. `around` or `shared_beside` then checks it."""
        row = bisect_left(self.rows, key, key=self._contexts(len(key)))
        return range(row, row)

    def shared_beside(self, key: bytes, rows: range) -> int:
        """The most tokens that the key has in common with the row before or the row after these."""
        size, number = len(key), int.from_bytes(key)
        before, after = self._checked_context(rows.start - 1, size), self._checked_context(rows.stop, size)
        differences = [
            number ^ int.from_bytes(context.ljust(size, b"\0")) for context in (before, after) if context
        ]
        return (8 * size - min(differences).bit_length()) // (8 * self._width) if differences else 0

    def around(self, key: bytes, known: range) -> range:
        """The key's rows, given some of them or their spot. Most matches are rare, so look nearby first."""
        if not key:
            return self.rows
        context, rows = self._contexts(len(key)), self.rows
        start, stop, before, after = known.start, known.stop, 1, 1
        while before <= start and context(start - before) == key:
            before *= _GALLOP
        while stop + after <= len(rows) and context(stop + after - 1) == key:
            after *= _GALLOP
        start = bisect_left(rows, key, max(start - before + 1, 0), start, key=context)
        stop = bisect_right(rows, key, stop, min(stop + after - 1, len(rows)), key=context)
        if self._order.unchecked or self._text.unchecked:
            for row in {start - 1, start, stop - 1, stop}:
                self._checked_context(row, len(key))
        return range(start, stop)

    def rows_before(self, keys: NDArray[np.bytes_]) -> NDArray[np.int64]:
        """For many keys at once, of at most `PADDING_BYTES`: how many rows come before each."""
        contexts = np.ndarray(self.places * self._width, keys.dtype, self._text.data, strides=(1,))

        def offsets(rows: np.ndarray) -> np.ndarray:
            units = self._row_words[rows].astype(np.intp) & self._row_mask
            return np.minimum(units * self._bytes_a_unit, len(contexts) - 1)  # a damaged row may hold any

        found, span = np.zeros(len(keys), np.int64), len(self.rows) + 1
        while half := span // 2:
            found += half * (contexts[offsets(found + (half - 1))] < keys)
            span -= half
        if self._order.unchecked or self._text.unchecked:
            beside = np.concatenate([found - 1, found]).clip(0, len(self.rows) - 1)
            self._order.check_each(beside * self._row_width, self._row_width)
            self._text.check_each(offsets(beside), keys.itemsize)
        return found

    def _ids(self, words: np.ndarray) -> NDArray[Any]:
        return words.astype(np.uint16) if self._width == 2 else words >> 8

    def _contexts(self, size: int) -> Callable[[int], bytes]:
        """From a row to so many bytes of its context, unchecked. This is the innermost loop of a query."""
        file, word, mask, unit = self._file, self._row_words.item, self._row_mask, self._bytes_a_unit
        return lambda row: file[(at := (word(row) & mask) * unit) : at + size]

    def _checked_context(self, row: int, size: int) -> bytes:
        """Empty if there is no such row."""
        if row not in self.rows:
            return b""
        at = (self._row_words.item(row) & self._row_mask) * self._bytes_a_unit
        if self._order.unchecked:
            self._order.check(row * self._row_width, (row + 1) * self._row_width)
        if self._text.unchecked:
            self._text.check(at, at + size)
        return self._file[at : at + size]
