"""Which parts of a text a corpus holds as a whole. A model recites those, so they say nothing of new text.

Shared phrases and lines are not among them: they are what a corpus memory is for.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ngm_onnx.corpus.index import Index

PASSAGE = 48
"""A common stretch of this many tokens was copied."""
SHORTEST_DOCUMENT = 10
"""A document of the corpus with fewer tokens may turn up in a text by chance."""

_OPENING = SHORTEST_DOCUMENT - 2
_BATCH = 4096


class Overlap:
    def __init__(self, index: Index) -> None:
        self._index = index
        # Without their first and last tokens, which can merge with the text around them.
        self._short_documents = {
            tuple(ids[1:-1].tolist())
            for _, ids in index.each_document()
            if SHORTEST_DOCUMENT <= len(ids) < PASSAGE + 2
        }
        self._lengths_by_opening: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for ids in self._short_documents:
            self._lengths_by_opening[ids[:_OPENING]].add(len(ids))

    def new_parts(self, ids: np.ndarray) -> list[np.ndarray]:
        """A document, less what the corpus holds. Scraps between copied parts are edits, and go too."""
        if not len(ids) or self._index.count(ids):
            return []
        copied = np.zeros(len(ids), bool)
        for start, length in (*self._passages(ids), *self._documents(ids.tolist())):
            copied[start : start + length] = True
        if not copied.any():
            return [ids]
        bounds = np.flatnonzero(np.diff(copied, prepend=True, append=True)).reshape(-1, 2)
        return [ids[start:end] for start, end in bounds if end - start >= PASSAGE]

    def holds(self, text: str) -> bool:
        """Whether a text stands in the corpus, whatever comes before and after it there."""
        return self._index.count(self._index.encode(text)[1:-1]) > 0

    def _passages(self, ids: np.ndarray) -> Iterator[tuple[int, int]]:
        """Each passage covers one of the text's half-length blocks, so only their surroundings are tried."""
        if len(ids) < PASSAGE:
            return
        half = PASSAGE // 2
        blocks = self._occurring(ids, np.arange(0, len(ids) - half + 1, half), half)
        starts = np.unique((blocks[:, None] - np.arange(half)).clip(0, len(ids) - PASSAGE))
        for start in self._occurring(ids, starts, PASSAGE).tolist():
            yield start, PASSAGE

    def _occurring(self, ids: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
        stretches, found = sliding_window_view(ids, length), np.zeros(len(starts), bool)
        for at in range(0, len(starts), _BATCH):
            batch = slice(at, at + _BATCH)
            found[batch] = self._index.count_batch(stretches[starts[batch]].tolist()) > 0
        return starts[found]

    def _documents(self, ids: list[int]) -> Iterator[tuple[int, int]]:
        """The corpus's documents that are too short to be found as passages."""
        for start in range(len(ids) if self._short_documents else 0):
            for length in self._lengths_by_opening.get(tuple(ids[start : start + _OPENING]), ()):
                if tuple(ids[start : start + length]) in self._short_documents:
                    yield start, length
