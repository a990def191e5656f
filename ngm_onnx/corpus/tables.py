"""An index laid out as the tensors that the lookup inside a graph reads."""

import math
from dataclasses import dataclass

import numpy as np

from ngm_onnx.corpus.index import Index
from ngm_onnx.errors import NgmError

MAX_LENGTH = 16
"""Only this many of the newest tokens are matched."""
MAX_CONTINUATIONS = 64
"""Of a match with more occurrences, this many evenly spaced ones are looked at."""
MAX_TOKENS = 100_000_000
"""At 14 bytes a token, the tables then still fit in a graph file."""

BLOCK = 32
SEPARATOR = 2**24
_MAX_FANOUT = 96


@dataclass(frozen=True)
class Tables:
    tokens: np.ndarray
    """The corpus in reading order, with SEPARATOR between documents and MAX_LENGTH of them in front."""
    positions: np.ndarray
    """The rows: each token's position, sorted by the tokens before it, and filled up to whole blocks."""
    levels: list[np.ndarray]
    """The search tree over the blocks' first rows, from the root down: [node, key, token]."""
    reach: np.ndarray
    """[block, length]: the first row that shares `length` tokens with the block's first row, and the
    last that shares them with the next block's."""

    @classmethod
    def of(cls, index: Index) -> "Tables":
        if not 0 < index.num_tokens <= MAX_TOKENS:
            raise NgmError(f"a model can hold 1 to {MAX_TOKENS:,} tokens; the index has {index.num_tokens:,}")
        tokens = np.pad(index.tokens(), (MAX_LENGTH, 0), constant_values=index.vocab_size)
        tokens[tokens == index.vocab_size] = SEPARATOR
        positions: np.ndarray = index.order() + MAX_LENGTH
        positions = positions[tokens[positions] != SEPARATOR]
        # Only separators precede the corpus's first token, so as filler it matches nothing and sorts last.
        positions = np.pad(positions, (0, -len(positions) % BLOCK + 1), constant_values=positions.min())
        keys = tokens[positions[:-1:BLOCK, None] - np.arange(1, MAX_LENGTH + 1, dtype=np.int32)]
        return cls(tokens, positions, _levels(keys), _reach(tokens, positions))


def _levels(keys: np.ndarray) -> list[np.ndarray]:
    depth = max(math.ceil(math.log(len(keys), _MAX_FANOUT)), 1)
    fanout = int(len(keys) ** (1 / depth)) + 1
    keys = np.pad(keys, [(0, fanout**depth - len(keys)), (0, 0)], constant_values=SEPARATOR)
    return [
        np.ascontiguousarray(keys[:: fanout**below].reshape(-1, fanout, MAX_LENGTH)[:, 1:])
        for below in reversed(range(depth))
    ]


def _reach(tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    edges = np.arange(0, len(positions), BLOCK)
    reach = np.zeros((len(edges) - 1, MAX_LENGTH + 1, 2), np.int32)  # length 0 is no match, and is ignored
    starts_group = np.zeros(len(positions) + 1, bool)
    starts_group[[0, -1]] = True
    tied = np.arange(1, len(positions), dtype=np.int32)  # rows that so far equal the row above
    for length in range(1, MAX_LENGTH + 1):
        same = tokens[positions[tied] - length] == tokens[positions[tied - 1] - length]
        starts_group[tied[~same]] = True
        tied = tied[same]
        starts = np.flatnonzero(starts_group)
        group = starts.searchsorted(edges, side="right")
        reach[:, length, 0], reach[:, length, 1] = starts[group[:-1] - 1], starts[group[1:]] - 1
    return reach
