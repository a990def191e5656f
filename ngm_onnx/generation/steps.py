"""The steps of a single row, which may carry drafts."""

import sys
import time
from dataclasses import dataclass

import numpy as np

from ngm_onnx.generation.drafting import Drafter
from ngm_onnx.generation.rows import Row
from ngm_onnx.runtime.decoding import Decoding

_FILLER = 0


@dataclass(frozen=True)
class Steps:
    """Each token is chosen from the model's logits as it would be anyway. While those are the drafted ones,
    the logits for the next are already there; so the result does not depend on the draft."""

    decoding: Decoding
    row: Row
    context_length: int | None
    fills: bool
    """Whether a lone token gets a second one for company, so that it is computed as it is in a draft."""

    def run(self, drafter: Drafter | None) -> int:
        """Finish the row. Returns the number of steps."""
        row, steps, ahead = self.row, 0, None
        if drafter:
            drafter.start(row.ids, free=int(self.fills))
        while not row.done:
            steps, known = steps + 1, len(row.ids)
            most = min(row.limit - len(row.result.token_ids) - 1, self._room)
            draft = drafter.propose(most) if drafter else []
            if drafter and self.fills and not draft and most > 0 and ahead is not None:
                draft = [_hunch(ahead, row.ids[-1])]
            seconds, ahead = self._verify(draft)
            if drafter:
                drafter.observe(len(draft), row.ids[known:], seconds)
        return steps

    @property
    def _room(self) -> int:
        """For drafted tokens. No filler fits after the context's last position, so that always runs alone."""
        return (self.context_length or sys.maxsize) - len(self.row.ids) - self.fills

    def _verify(self, draft: list[int]) -> tuple[float, np.ndarray]:
        """Take tokens up to the first that was not drafted.

        Returns the seconds that the model took, and the logits after the rejected token, or else the last.
        """
        row, started = self.row, time.perf_counter()
        filler = [_FILLER] if self.fills and not draft and self._room >= 0 else []
        logits = self.decoding.step(np.array([[row.ids[-1], *draft, *filler]]))[0]
        seconds = time.perf_counter() - started
        for position, drafted in enumerate([*draft, None]):
            if row.take(logits[position]) != drafted or row.done:
                break
        started = time.perf_counter()
        self.decoding.rewind(len(row.ids) - 1)
        return seconds + time.perf_counter() - started, logits[min(position + 1, len(logits) - 1)]


def _hunch(ahead: np.ndarray, taken: int) -> int:
    """What would have followed a rejected token follows the one taken in its place one time in ten.

    That is too seldom to pay for a longer step, but better than a filler.
    """
    ahead = ahead.copy()
    ahead[taken] = -np.inf
    return int(ahead.argmax())
