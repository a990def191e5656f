"""A part of a corpus, drawn from all over it."""

import numpy as np

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.retokenize import documents_of

PASSAGE = 2048
"""A longer document is cut into passages of this many tokens, which are kept or left one by one."""


def choose_passages(index: Index, tokens: int, seed: int = 0) -> np.ndarray:
    """For each entry of `index.tokens()`, whether it is among random passages of at most `tokens` in all.

    Of passages that are the same, only one is chosen.
    """
    passages, start, size = {}, 1, max(min(PASSAGE, tokens // 4), 1)
    for _, ids in documents_of(index):
        for at in range(0, len(ids), size):
            passage = ids[at : at + size]
            passages[hash(passage.tobytes())] = range(start + at, start + at + len(passage))
        start += len(ids) + 1
    chosen, distinct = np.zeros(start, bool), list(passages.values())
    for passage in (distinct[at] for at in np.random.default_rng(seed).permutation(len(distinct))):
        if len(passage) <= tokens:
            chosen[passage.start : passage.stop], tokens = True, tokens - len(passage)
    return chosen


def stretches(index: Index, chosen: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Each unbroken run of chosen tokens as a document, under the name of the one that it is from."""
    tokens, entries = index.tokens(), index.documents()
    separators = np.flatnonzero(tokens == index.vocab_size)
    runs = np.flatnonzero(np.diff(chosen & (tokens != index.vocab_size), prepend=False)).reshape(-1, 2)
    return [(entries[separators.searchsorted(start) - 1].name, tokens[start:end]) for start, end in runs]
