"""What followed the longest match, read from a model's tables outside its graph."""

from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

import numpy as np

from ngm_onnx.corpus.tables import MAX_LENGTH

_BACK = np.arange(1, MAX_LENGTH + 1)


class Match(NamedTuple):
    """`total` tokens follow the last `length` of a context. Where they are many, the rare have no share."""

    length: int
    total: int
    shares: dict[int, float]

    @classmethod
    def of(cls, length: int, total: int, followers: list[int]) -> "Match":
        """From all of them, or a fair sample."""
        if len(followers) == 1:
            return cls(length, total, {followers[0]: 1.0})
        return cls(length, total, {token: n / len(followers) for token, n in Counter(followers).items()})


NO_MATCH = Match(0, 0, {})


class TableLookup(NamedTuple):
    """The arrays are those of `Tables`."""

    tokens: np.ndarray
    blocks: np.ndarray
    summary_of: np.ndarray
    summaries: np.ndarray

    def longest(self, ids: list[int]) -> Match:
        """The context belongs between two rows, so its longest match is in that block or in the next."""
        context, size = ids[: -MAX_LENGTH - 1 : -1], self.blocks.shape[2] - 1
        own = min(self._block_of(context), len(self.blocks) - 1)
        first = max(own - 1, 0)
        positions = self.blocks[first : own + 1, 0, :size].ravel()
        same = self.tokens[positions[:, None] - _BACK[: len(context)]] == context
        shared = np.logical_and.accumulate(same, axis=1).sum(1)
        if not (length := int(shared.max())):
            return NO_MATCH
        for block, first_row in enumerate(shared[::size].tolist(), first):
            if first_row == length and (number := self.summary_of.item(block * (MAX_LENGTH + 1) + length)):
                return self._summary(length, number)
        followers = self.tokens[positions[shared == length]].astype(int).tolist()
        return Match.of(length, len(followers), followers)

    def _block_of(self, context: list[int]) -> int:
        """The first whose first row is not above the context. They are numbered from the last."""
        tokens, position = self.tokens, self.blocks[:, 0, 0].item

        def is_not_above(block: int) -> bool:
            end = position(block) - 1
            return bool(tokens[end : end - len(context) : -1].tolist() <= context)

        return bisect_left(range(len(self.blocks)), True, key=is_not_above)

    def _summary(self, length: int, number: int) -> Match:
        *entries, total, _ = self.summaries[number].tolist()
        pairs = zip(entries[: len(entries) // 2], entries[len(entries) // 2 :], strict=True)
        return Match(length, int(total), {int(token): count / total for token, count in pairs if count})
