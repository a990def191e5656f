"""The documents that hold phrases: at least one phrase of every clause."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ngm_onnx.corpus.matches import Matcher
from ngm_onnx.corpus.shard import Shard

Phrase = tuple[int, ...]


class Holders(NamedTuple):
    """Such documents of one shard. Each array has an entry for each of them."""

    shard: Shard
    documents_before: int
    """In the earlier shards."""
    documents: np.ndarray
    occurrences: np.ndarray
    """Of all the phrases."""
    first_positions: np.ndarray
    first_lengths: np.ndarray
    """Of the phrase that comes first."""


def holders(matcher: Matcher, clauses: Sequence[Sequence[Phrase]]) -> Iterator[Holders]:
    """Shard by shard, so that memory does not grow with the index."""
    rows_of = {phrase: dict(matcher.find(phrase)) for clause in clauses for phrase in clause}
    documents_before = 0
    for shard in matcher.shards:
        rows = {phrase: by_shard[shard] for phrase, by_shard in rows_of.items() if shard in by_shard}
        if all(any(phrase in rows for phrase in clause) for clause in clauses):
            yield Holders(shard, documents_before, *_in_shard(shard, rows, clauses))
        documents_before += shard.facts.num_documents


def _in_shard(
    shard: Shard, rows: dict[Phrase, range], clauses: Sequence[Sequence[Phrase]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    starts = shard.starts()
    positions = {phrase: np.sort(shard.positions(some)) - len(phrase) for phrase, some in rows.items()}
    holding = {phrase: np.unique(starts.searchsorted(at, "right") - 1) for phrase, at in positions.items()}
    by_clause = (
        reduce(np.union1d, [holding[phrase] for phrase in clause if phrase in rows]) for clause in clauses
    )
    documents = reduce(np.intersect1d, by_clause)
    occurrences, first_lengths = np.zeros((2, len(documents)), np.int64)
    first_positions = starts[documents + 1].astype(np.int64)
    for phrase, at in positions.items():
        begin, end = at.searchsorted(starts[documents]), at.searchsorted(starts[documents + 1])
        occurrences += end - begin
        first = at.take(begin, mode="clip")
        is_first = (begin < end) & (first < first_positions)
        first_positions[is_first], first_lengths[is_first] = first[is_first], len(phrase)
    return documents, occurrences, first_positions, first_lengths
