"""Tallies of followers. A shard stores those of its frequent contexts, so that no query reads many rows."""

from bisect import bisect_left
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngm_onnx.corpus.sections import Section
from ngm_onnx.corpus.sorting import cores

FREQUENT = 4096
"""Rows of one shard."""

_LONGEST_CONTEXT = 16
_BYTES_A_TOKEN = 0.8  # the most that stored tallies may take
_ENTRY_BYTES = 8
_ID_BITS = 24
_CHUNK = 1 << 16
_SORTED_UP_TO = 1 << 18  # followers; more are quicker to count in an array as long as the vocabulary


class Tally(NamedTuple):
    """Commonest first, and then by id. The separator is left out."""

    tokens: NDArray[np.int64]
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, followers: np.ndarray, separator: int) -> "Tally":
        if len(followers) > _SORTED_UP_TO:
            return cls.sum([followers], [], separator)
        followers = np.sort(np.append(followers, followers.dtype.type(separator)))
        ends = (followers[1:] != followers[:-1]).nonzero()[0]
        counts = ends + 1
        counts[1:] -= ends[:-1] + 1
        return cls._ordered(followers[ends], counts)

    @classmethod
    def sum(cls, followers: Iterable[np.ndarray], tallies: Iterable["Tally"], separator: int) -> "Tally":
        counts = np.zeros(separator + 1, np.int64)
        for some in followers:
            np.add.at(counts, some, 1)
        for tally in tallies:
            np.add.at(counts, *tally)
        tokens = (counts[:separator] > 0).nonzero()[0]
        return cls._ordered(tokens, counts[tokens])

    @classmethod
    def _ordered(cls, tokens: np.ndarray, counts: np.ndarray) -> "Tally":
        packed = -counts << _ID_BITS | tokens
        packed.sort()
        return cls(packed & (1 << _ID_BITS) - 1, -(packed >> _ID_BITS))


class StoredTallies(NamedTuple):
    tallied_rows: Section
    tally_ends: Section
    tallies: Section

    def get(self, rows: range) -> Tally | None:
        if len(rows) < FREQUENT:
            return None
        keys, key = self.tallied_rows.read().cast("Q"), _key(rows.start, rows.stop)
        if (number := bisect_left(keys, key)) == len(keys) or keys[number] != key:
            return None
        start, stop = self.tally_ends.read().cast("Q")[number : number + 2]
        entries = np.frombuffer(self.tallies.read(start, stop), "<u4").astype(np.int64)
        return Tally(entries[: len(entries) // 2], entries[len(entries) // 2 :])


def tally_sections(text: np.ndarray, order: np.ndarray, separator: int) -> dict[str, bytes]:
    """For `StoredTallies`: the most frequent contexts, as many as there is room for."""
    frequent = sorted(_frequent(text, order, separator), key=lambda rows: (rows[0] - rows[1], rows))
    with ThreadPoolExecutor(cores()) as pool:
        chunks = (order[at : at + _CHUNK] for at in range(0, len(order), _CHUNK))
        followers = np.concatenate(list(pool.map(lambda places: text.take(places - 1), chunks)))
    room, stored = _BYTES_A_TOKEN * len(order), {}
    for start, stop in frequent:
        tally = Tally.of(followers[start:stop], separator)
        if (size := _ENTRY_BYTES * len(tally.tokens)) <= room:
            stored[_key(start, stop)], room = np.concatenate(tally).astype("<u4").tobytes(), room - size
    keys = sorted(stored)
    return {
        "tallied_rows": np.array(keys, "<u8").tobytes(),
        "tally_ends": np.cumsum([0, *(len(stored[key]) for key in keys)], dtype="<u8").tobytes(),
        "tallies": b"".join(stored[key] for key in keys),
    }


def _key(start: int, stop: int) -> int:
    return start << 32 | stop


def _frequent(text: np.ndarray, order: np.ndarray, separator: int) -> set[tuple[int, int]]:
    """The rows of each frequent context. They hold two neighbours among rows sampled this densely."""

    def shared(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        ours, theirs = (
            text.take(order[some, None] + np.arange(_LONGEST_CONTEXT), mode="clip") for some in (rows, others)
        )
        return np.logical_and.accumulate((ours == theirs) & (ours != separator), axis=1).sum(1)

    step, lengths = FREQUENT // 2, np.arange(1, _LONGEST_CONTEXT + 1)
    sampled = np.arange(0, len(order), step)
    is_tied = shared(sampled[:-1], sampled[1:]) >= lengths[:, None]
    # Each run of ties gives its first and its last sample. From both, bisect outwards to the context's edge.
    which_length, sample = np.diff(is_tied, prepend=False, append=False).nonzero()
    inside = sampled[sample]
    outside = (inside + np.resize([-step, step], len(inside))).clip(-1, len(order))
    for _ in range(step.bit_length()):
        middle = inside + np.trunc((outside - inside) / 2).astype(np.intp)
        is_inside = shared(inside, middle) >= lengths[which_length]
        inside, outside = np.where(is_inside, middle, inside), np.where(is_inside, outside, middle)
    found = [(0, len(order)), *zip(inside[::2].tolist(), outside[1::2].tolist(), strict=True)]
    return {(start, stop) for start, stop in found if stop - start >= FREQUENT}
