"""A part of a corpus, drawn from all over it. One shard is in memory at a time."""

import hashlib
import heapq
from collections.abc import Iterator

import numpy as np

from ngm_onnx.corpus.index import Index

PASSAGE = 2048
"""A longer document is cut into passages of this many tokens, which are kept or left one by one."""

_CANDIDATES = 2  # times the tokens wanted, so that short passages can fill what long ones leave


def choose_passages(index: Index, tokens: int, seed: int = 0) -> np.ndarray:
    """[passage, 2]: the start and the stop in `index.tokens()` of random ones, of at most `tokens` in all.

    A passage's lot is a hash of its ids, and the highest lots win. So of passages that are the same only one
    is chosen, and only the best so far need be remembered.
    """
    size, salt = max(min(PASSAGE, tokens // 4), 1), b"%d " % seed
    lots: list[bytes] = []
    candidates: dict[bytes, range] = {}
    held, lowest = 0, b""
    for start, _, ids in _placed_documents(index):
        for at in range(0, len(ids), size):
            passage = ids[at : at + size]
            lot = hashlib.sha256(salt + passage.tobytes()).digest()[:8]
            if lot > lowest and lot not in candidates:
                heapq.heappush(lots, lot)
                candidates[lot], held = range(start + at, start + at + len(passage)), held + len(passage)
                while held > _CANDIDATES * tokens:
                    lowest = heapq.heappop(lots)
                    held -= len(candidates.pop(lowest))
    chosen = []
    for span in (candidates[lot] for lot in sorted(lots, reverse=True)):
        if len(span) <= tokens:
            chosen.append((span.start, span.stop))
            tokens -= len(span)
    return np.array(sorted(chosen), np.int64).reshape(-1, 2)


def all_but(index: Index, chosen: np.ndarray) -> np.ndarray:
    """What lies between the chosen passages, in the same form."""
    return np.concatenate([[0], chosen.ravel(), [index.num_tokens + index.num_documents + 1]]).reshape(-1, 2)


def stretches(index: Index, chosen: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Each unbroken run of chosen tokens as a document, under the name of the one that it is from."""
    edges, times = np.unique(chosen, return_counts=True)
    runs = iter(edges[times % 2 == 1].reshape(-1, 2).tolist())  # where two passages meet there is no edge
    found, run = [], next(runs, None)
    for start, name, ids in _placed_documents(index):
        while run and run[0] < start + len(ids):
            if len(part := ids[max(run[0] - start, 0) : max(run[1] - start, 0)]):
                found.append((name, part.copy()))  # a view would keep its whole shard in memory
            if run[1] > start + len(ids):
                break
            run = next(runs, None)
    return found


def _placed_documents(index: Index) -> Iterator[tuple[int, str, np.ndarray]]:
    """Each one's start in `index.tokens()`, name and ids."""
    start = 1
    for name, ids in index.each_document():
        yield start, name, ids
        start += len(ids) + 1
