"""An index laid out as the tensors that the lookup inside a graph reads.

The corpus's positions are *rows*, sorted by the tokens before them, newest first, so the occurrences of a
context are one run of rows. A context with more rows than a block holds is *frequent*, and its followers
are tallied here, into a *summary*. Any other lies whole in one block, where the graph counts it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.tree import LOWEST, levels_of

MAX_LENGTH = 16
"""Only this many of the newest tokens are matched."""
SEPARATOR = 2**24

_BATCH = 1 << 18


@dataclass(frozen=True)
class Plan:
    """What a scorer needs to know of the corpus."""

    orders: dict[str, tuple[int, int]]
    """Each takes the longest match that has from so many to so many tokens."""
    block: int
    followers: int
    """In a summary: the commonest, or else those of so many evenly spaced rows."""
    spaced: bool = False


@dataclass(frozen=True)
class Tables:
    """Ids are fp32, which holds them exactly. Blocks and nodes are numbered from the last to the first."""

    tokens: np.ndarray
    """The corpus in reading order, with SEPARATOR between documents and MAX_LENGTH of them in front."""
    token_counts: np.ndarray
    levels: list[np.ndarray]
    """The search tree over the blocks, from the root down: [node, token, key]."""
    blocks: np.ndarray
    """[block, 1, row]: its rows' positions, filler that matches nothing, and the next block's first row."""
    summary_of: np.ndarray
    """[block * (MAX_LENGTH + 1) + length]: that of the block's first row's context, or 0 if it has none."""
    summaries: np.ndarray
    """[summary]: followers, their counts, the context's count, and 0. Summary 0 is empty, and ends in 1."""

    @classmethod
    def of(cls, index: Index, plan: Plan) -> "Tables":
        tokens, positions = _text_and_rows(index)
        shared = _shared_lengths(tokens, positions)
        frequent = [_frequent(shared, length, plan.block) for length in range(1, MAX_LENGTH + 1)]
        starts = _block_starts(shared, frequent, plan.block)[::-1]
        summary_of, summaries = _summarise(tokens, positions, starts, frequent, plan)
        levels = _levels(tokens, positions[starts], shared[starts])
        counts = sum(
            np.bincount(part[part != SEPARATOR].astype(np.intp), minlength=index.vocab_size)
            for part in _batches(tokens)
        )
        blocks = _blocks(positions, starts, plan.block)
        return cls(tokens, np.asarray(counts, np.float32), levels, blocks, summary_of, summaries)

    @property
    def nbytes(self) -> int:
        arrays = (self.tokens, self.token_counts, *self.levels, self.blocks, self.summary_of, self.summaries)
        return sum(array.nbytes for array in arrays)


def _batches(array: np.ndarray) -> Iterator[np.ndarray]:
    return (array[at : at + _BATCH] for at in range(0, len(array), _BATCH))


def _text_and_rows(index: Index) -> tuple[np.ndarray, np.ndarray]:
    """A row has a token before it and a follower. Last comes the filler: a position after a separator."""
    tokens = np.concatenate([np.full(MAX_LENGTH, SEPARATOR), index.tokens()], dtype=np.float32)
    tokens[tokens == index.vocab_size] = SEPARATOR
    is_text = tokens != SEPARATOR
    moved = (part + MAX_LENGTH for part in _batches(index.order()))
    rows = [part[is_text[part] & is_text[part - 1]] for part in moved]
    return tokens, np.concatenate([*rows, [is_text.argmax()]], dtype=np.int32)


def _shared_lengths(tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """How many tokens of context each row has in common with the row above."""
    shared = np.zeros(len(positions), np.uint8)
    for start in range(1, len(positions), _BATCH):
        tied = np.arange(start, min(start + _BATCH, len(positions)))
        for length in range(1, MAX_LENGTH + 1):
            token = tokens[positions[tied] - length]
            tied = tied[(token == tokens[positions[tied - 1] - length]) & (token != SEPARATOR)]
            shared[tied] = length
    return shared


def _frequent(shared: np.ndarray, length: int, block: int) -> np.ndarray:
    """[context, 2]: the first row of each frequent context of this length, and the row after its last."""
    runs = np.flatnonzero(np.diff(shared >= length, append=False)).reshape(-1, 2)
    return runs[runs[:, 1] - runs[:, 0] >= block] + [0, 1]


def _block_starts(shared: np.ndarray, frequent: list[np.ndarray], block: int) -> np.ndarray:
    """Fill each block as far as it goes without cutting through a context that has no summary."""
    may_start = np.append(shared == 0, True)
    for length, contexts in enumerate(frequent, 1):
        edges = np.zeros(len(shared) + 1, np.int8)
        edges[contexts[:, 0]] += 1
        edges[contexts[:, 1]] -= 1
        may_start[:-1] |= (shared == length) & edges[:-1].cumsum(dtype=np.int8).view(bool)
    allowed, starts = may_start.tobytes(), [0]
    while starts[-1] + block < len(shared):
        starts.append(allowed.rindex(1, starts[-1] + 1, starts[-1] + block + 1))
    return np.array(starts, np.int32)


def _blocks(positions: np.ndarray, starts: np.ndarray, block: int) -> np.ndarray:
    filler = len(positions) - 1
    ends, blocks = np.append(filler, starts[:-1]), np.empty((len(starts), 1, block + 1), np.int32)
    for row in range(block):
        blocks[:, 0, row] = positions[np.where(starts + row < ends, starts + row, filler)]
    blocks[:, 0, block] = positions[ends]
    return blocks


def _summarise(
    tokens: np.ndarray, positions: np.ndarray, starts: np.ndarray, frequent: list[np.ndarray], plan: Plan
) -> tuple[np.ndarray, np.ndarray]:
    """Contexts of several lengths that have the same rows share a summary."""
    contexts, numbers = np.unique(np.concatenate(frequent), axis=0, return_inverse=True)
    summary_of = np.zeros((len(starts), MAX_LENGTH + 1), np.int32)
    by_length = np.split(numbers.ravel() + 1, np.cumsum([len(some) for some in frequent]))
    for length, (some, own) in enumerate(zip(frequent, by_length, strict=False), 1):
        if len(some):
            at = (some[:, 0].searchsorted(starts, side="right") - 1).clip(0)
            summary_of[:, length] = own[at] * ((some[at, 0] <= starts) & (starts < some[at, 1]))
    size, summaries = plan.followers, np.zeros((len(contexts) + 1, 2 * plan.followers + 2), np.float32)
    summaries[0, -1] = 1
    for summary, (first, end) in zip(summaries[1:], contexts.tolist(), strict=True):
        rows = first + np.arange(size) * (end - first) // size if plan.spaced else slice(first, end)
        followers, counts = np.unique(tokens[positions[rows]], return_counts=True)
        commonest = (-counts).argsort(kind="stable")[:size]
        summary[: len(commonest)] = followers[commonest]
        summary[size : size + len(commonest)] = counts[commonest] * ((end - first) / counts.sum())
        summary[-2] = end - first
    return summary_of.ravel(), summaries


def _levels(tokens: np.ndarray, firsts: np.ndarray, shared: np.ndarray) -> list[np.ndarray]:
    """A block's key is as much of its first row's context as tells it from the row above."""
    keys = np.full((len(firsts), MAX_LENGTH), LOWEST, np.float32)
    for back in range(MAX_LENGTH):
        told = np.flatnonzero(shared[:-1] >= back)
        keys[told, back] = tokens[firsts[told] - back - 1]
    return levels_of(keys)
