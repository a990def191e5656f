"""Where a phrase occurs and what follows it, in all the shards together."""

import functools
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.shard import Shard
from ngm_onnx.corpus.tallies import FREQUENT, Tally

Ids: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
Match: TypeAlias = tuple[tuple[Shard, range], ...]
"""A phrase's rows, in each shard that has some."""

_FIRST_REACH, _REACH_GROWTH = 16, 8  # in tokens; a query costs what its match does, however long the context
_SMALLEST_BATCH = 32  # for fewer phrases, numpy's calls cost more than they save
_BATCH = 4096
_ROWS_AT_ONCE = 1 << 16
_KEPT_TALLIES = 1024


class Matcher:
    def __init__(self, shards: list[Shard], vocab_size: int) -> None:
        self.shards, self._separator, self._width = shards, vocab_size, layout.token_width(vocab_size)
        self.kept_tally = functools.lru_cache(_KEPT_TALLIES)(functools.partial(_tally, separator=vocab_size))

    def key(self, ids: Ids) -> bytes:
        """The ids from last to first. One outside the vocabulary matches nothing."""
        width, end = self._width, self._separator
        ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        return b"".join([int(id_ if 0 <= id_ < end else end + 1).to_bytes(width) for id_ in reversed(ids)])

    def find(self, ids: Ids) -> Match:
        key = self.key(ids)
        found = ((shard, shard.suffixes.around(key, shard.suffixes.locate(key))) for shard in self.shards)
        return tuple(each for each in found if each[1])

    def count(self, ids: Ids) -> int:
        return sum(len(rows) for _, rows in self.find(ids))

    def tally(self, match: Match) -> Tally:
        is_frequent = sum(len(rows) for _, rows in match) >= FREQUENT
        return self.kept_tally(match) if is_frequent else _tally(match, self._separator)

    def suffixes_of(self, ids: Ids) -> Iterator[tuple[int, Match]]:
        """The lengths and matches of the suffixes that occur, from the longest down to the empty one.

        After the first, a match may lack rows that an earlier one had: go on only if those are of no use.
        """
        reach = _FIRST_REACH
        while True:
            key = self.key(ids[-reach:])
            rows = [shard.suffixes.locate(key) for shard in self.shards]
            lengths = [
                shard.suffixes.shared_beside(key, at) for shard, at in zip(self.shards, rows, strict=True)
            ]
            if max(lengths) < reach:
                break
            reach *= _REACH_GROWTH
        while True:
            length = max(lengths)
            holders = [(at, shard) for at, shard in enumerate(self.shards) if lengths[at] == length]
            for at, shard in holders:
                rows[at] = shard.suffixes.around(key[: length * self._width], rows[at])
            yield length, tuple((shard, rows[at]) for at, shard in holders)
            if not length:
                return
            for at, shard in holders:
                lengths[at] = shard.suffixes.shared_beside(key, rows[at])

    def count_each(self, phrases: Sequence[Ids]) -> NDArray[np.int64]:
        """`count` for many phrases."""
        lengths = np.array([len(phrase) for phrase in phrases], np.int64)
        together = (lengths > 0) & (lengths * self._width <= layout.PADDING_BYTES)
        together &= together.sum() >= _SMALLEST_BATCH
        counts = np.empty(len(phrases), np.int64)
        for at in np.flatnonzero(~together).tolist():
            counts[at] = self.count(phrases[at])
        chosen = np.flatnonzero(together)
        for start in range(0, len(chosen), _BATCH):
            batch = chosen[start : start + _BATCH]
            counts[batch] = self._count_together([phrases[at] for at in batch.tolist()], lengths[batch])
        return counts

    def _count_together(self, phrases: list[Ids], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        ids = np.fromiter(chain.from_iterable(map(reversed, phrases)), np.int64)
        ids[(ids < 0) | (ids >= self._separator)] = self._separator + 1
        # The rows of a phrase lie between its key and that key with 1 added to its last token.
        keys = np.zeros((2, len(phrases), lengths.max()), np.int64)
        keys[:, np.arange(lengths.max()) < lengths[:, None]] = ids
        last = (1, np.arange(len(phrases)), lengths - 1)
        keys[last] = np.minimum(keys[last] + 1, self._separator + 1)
        spelled = np.frombuffer(
            layout.spell(keys.ravel(), self._width).tobytes(), f"S{lengths.max() * self._width}"
        )
        rows = np.zeros(len(spelled), np.int64)
        for shard in self.shards:
            rows += shard.suffixes.rows_before(spelled)
        return rows[len(phrases) :] - rows[: len(phrases)]


def _tally(match: Match, separator: int) -> Tally:
    stored, to_read = [], []
    for shard, rows in match:
        if tally := shard.stored_tally(rows):
            stored.append(tally)
        else:
            to_read.append((shard, rows))
    followers = (
        shard.suffixes.followers(rows[at : at + _ROWS_AT_ONCE])
        for shard, rows in to_read
        for at in range(0, len(rows), _ROWS_AT_ONCE)
    )
    if len(stored) == 1 and not to_read:
        tally = stored[0]
    elif not stored and 0 < sum(len(rows) for _, rows in to_read) <= _ROWS_AT_ONCE:
        tally = Tally.of(np.concatenate(list(followers)), separator)
    elif match:
        tally = Tally.sum(followers, stored, separator)
    else:
        tally = Tally(np.empty(0, np.int64), np.empty(0, np.int64))
    tally.tokens.flags.writeable = tally.counts.flags.writeable = False  # they may be handed out again
    return tally
