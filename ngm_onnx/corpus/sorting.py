"""Sort the suffixes of a text of tokens by prefix doubling (Manber and Myers), on every core.

Rows that agree on their first `depth` tokens are *tied*, and form a *group*. A round orders each group by the
rank of what comes `depth` tokens later, which doubles the depth. Whatever is sorted is packed into one
integer with its own place in the low bits, because numpy sorts integers far faster than it argsorts them.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 16
"""Rows that are worked on together: they fit a core's cache, and their keys fit 64 bits."""


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def sort_suffixes(text: np.ndarray) -> NDArray[np.int32]:
    """The places 0 to `len(text) - 1`, sorted by `text[place:]`."""
    with ThreadPoolExecutor(cores()) as pool:
        return _Sort(text, pool).finish()[1:]  # the first row is the empty suffix


class _Sort:
    def __init__(self, text: np.ndarray, pool: ThreadPoolExecutor) -> None:
        self._pool, size = pool, len(text) + 1
        self._place_bits, token_bits = size.bit_length(), (int(text.max()) + 1).bit_length()
        self._depth = min((64 - self._place_bits) // token_bits, 4)
        self._order = np.empty(size, np.int32)
        self._opens_group = np.ones(size, bool)
        """For each of the tied rows."""
        self._sort_by_first_tokens(text, token_bits)
        self._tied = np.arange(size, dtype=np.int32)
        self._rank = np.empty(size, np.int32)
        """For each place, the first row of its group."""

    def finish(self) -> NDArray[np.int32]:
        chunks = list(self._whole_groups())
        while True:
            # No rank may change while a group is being ordered, so the two steps take turns.
            still_tied = list(self._pool.map(self._rank_rows, chunks))
            self._tied, self._opens_group = map(np.concatenate, zip(*still_tied, strict=True))
            del still_tied
            if not len(self._tied):
                return self._order
            chunks = list(self._whole_groups())
            list(self._pool.map(self._order_groups, chunks))
            self._depth *= 2

    def _sort_by_first_tokens(self, text: np.ndarray, token_bits: int) -> None:
        """Bits that are left over take the start of one more token, which breaks some ties early."""
        keys = np.zeros(len(self._order), np.uint64)
        spare_bits = min(64 - self._place_bits - self._depth * token_bits, token_bits)

        def pack(start: int) -> None:
            some = keys[start : start + _CHUNK]
            tokens = text[start : start + _CHUNK + self._depth].astype(np.uint64) + 1  # 0 is past the end
            for offset, bits in enumerate([token_bits] * self._depth + [spare_bits]):
                later = tokens[offset : offset + len(some)]
                some <<= bits
                some[: len(later)] |= later >> token_bits - bits
            some <<= self._place_bits
            some |= np.arange(start, start + len(some), dtype=np.uint64)

        def unpack(start: int) -> None:
            self._order[start : start + _CHUNK] = keys[start : start + _CHUNK] & (1 << self._place_bits) - 1
            tokens = keys[start : start + _CHUNK + 1] >> self._place_bits
            self._opens_group[start + 1 : start + _CHUNK + 1] = tokens[1:] != tokens[:-1]

        list(self._pool.map(pack, range(0, len(keys), _CHUNK)))
        keys.partition(middle := len(keys) // 2)
        list(self._pool.map(np.ndarray.sort, (keys[:middle], keys[middle:])))
        list(self._pool.map(unpack, range(0, len(keys), _CHUNK)))

    def _whole_groups(self) -> Iterator[slice]:
        """Chunks of the tied rows. A group that is larger than a chunk stands alone."""
        opens, cuts = self._opens_group.tobytes() + b"\1", [0]
        while (start := cuts[-1]) < len(self._tied):
            cuts.append(max(opens.rfind(1, start, start + _CHUNK + 1), opens.index(1, start + 1)))
        return (slice(start, stop) for start, stop in pairwise(cuts))

    def _order_groups(self, chunk: slice) -> None:
        rows, opens = self._tied[chunk].astype(np.intp), self._opens_group[chunk]
        places, row_bits = self._order.take(rows), len(rows).bit_length()
        keys = opens.astype(np.int64).cumsum()
        keys <<= self._place_bits
        keys |= self._rank[self._depth :].take(places)
        keys <<= row_bits
        keys |= np.arange(len(rows))
        keys.sort()
        self._order[rows] = places.take(keys & (1 << row_bits) - 1)
        keys >>= row_bits
        np.not_equal(keys[1:], keys[:-1], out=opens[1:])

    def _rank_rows(self, chunk: slice) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """Returns the rows that are still tied, and which of them open a group."""
        rows, opens = self._tied[chunk], self._opens_group[chunk]
        first_rows, groups = rows.take(np.flatnonzero(opens)), opens.astype(np.intp)
        groups[0] = 0
        self._rank[self._order.take(rows).astype(np.intp)] = first_rows.take(groups.cumsum())
        is_alone = opens & np.append(opens[1:], True)
        tied = np.flatnonzero(~is_alone)
        return rows.take(tied), opens.take(tied)
