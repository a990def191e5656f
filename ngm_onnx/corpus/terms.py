"""Terms laid out as the tensors that the lookup inside a graph reads.

A *prefix* is the first tokens of some term. The contexts that end in a prefix are one range in the order of
the search tree, and ranges nest. So a leaf for each stretch between two edges of ranges knows every prefix
that its contexts end in, and can list all tokens that go on with one.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ngm_onnx.corpus.tree import LOWEST, levels_of

Prefix = tuple[int, ...]


@dataclass(frozen=True)
class TermTables:
    starts: np.ndarray
    """For each id, its boost as a term's first token."""
    levels: list[np.ndarray]
    first: np.ndarray
    """[leaf, 1]: its first entry of `tokens` and `boosts`."""
    last: np.ndarray
    tokens: np.ndarray
    boosts: np.ndarray
    """On top of `starts`. Entry 0 adds nothing."""

    @classmethod
    def of(cls, boosts: Mapping[Prefix, Mapping[int, float]], vocabulary: int) -> "TermTables":
        """`boosts` has those of the tokens that follow each prefix. Of several, a token gets the largest."""
        starts = np.zeros(vocabulary, np.float32)
        starts[[*boosts.get((), ())]] = [*boosts.get((), {}).values()]
        after = {
            prefix[::-1]: {token: max(float(boost - starts[token]), 0) for token, boost in followers.items()}
            for prefix, followers in boosts.items()
            if prefix
        }
        entries = [(0, 0.0)]
        spans: dict[Prefix, tuple[int, int]] = {(): (0, 0)}
        for context in after:
            gains: dict[int, float] = {}
            for length in range(1, len(context) + 1):
                more = after.get(context[:length], {})
                gains |= (
                    {token: max(gain, gains.get(token, 0)) for token, gain in more.items()} if gains else more
                )
            spans[context] = len(entries), len(entries) + len(gains) - 1
            entries += gains.items()
        edges = sorted({(), *after, *((*context[:-1], context[-1] + 1) for context in after)}, reverse=True)
        keys = np.full((len(edges), max(map(len, after), default=1)), LOWEST, np.float32)
        leaves = np.zeros((2, len(edges), 1), np.int32)
        for at, edge in enumerate(edges):
            keys[at, : len(edge)] = edge
            leaves[:, at, 0] = next(spans[edge[:n]] for n in range(len(edge), -1, -1) if edge[:n] in spans)
        tokens, added = zip(*entries, strict=True)
        return cls(
            starts,
            levels_of(keys),
            leaves[0],
            leaves[1],
            np.array(tokens, np.int32),
            np.array(added, np.float32),
        )

    @property
    def longest_prefix(self) -> int:
        return self.levels[0].shape[1]

    @property
    def most_followers(self) -> int:
        return int((self.last - self.first).max()) + 1
