"""Which tokens an encoder-decoder may write next."""

from typing import NamedTuple

import numpy as np

_LATEST_START = 50  # timestamps; one second


class Rules(NamedTuple):
    never: np.ndarray
    not_first: np.ndarray
    stops: np.ndarray
    first_timestamp: int | None = None
    """If Whisper is to write timestamps. All later ids are those."""

    def apply(self, logits: np.ndarray, written: list[int]) -> np.ndarray:
        allowed = logits.copy()
        allowed[self.never] = -np.inf
        if not written:
            allowed[self.not_first] = -np.inf
        if (start := self.first_timestamp) is not None:
            allowed[start:] = logits[start:]
            self._keep_time(allowed, written, start)
        return allowed

    def is_text(self, token: int) -> bool:
        return self.first_timestamp is None or token < self.first_timestamp

    def _keep_time(self, logits: np.ndarray, written: list[int], start: int) -> None:
        """Each segment's text stands between two timestamps, which never go back."""
        others, times = logits[:start], logits[start:]
        stamps = [token - start for token in written if token >= start]
        if not written:
            others[:] = times[_LATEST_START + 1 :] = -np.inf
        elif len(stamps) % 2 == 0:  # a segment has ended
            others[np.isin(np.arange(start), self.stops, invert=True)] = times[: stamps[-1]] = -np.inf
        elif written[-1] >= start:  # one has begun. A host would stop here, and listen again from there
            times[:] = others[self.stops] = -np.inf
        else:
            times[: stamps[-1] + 1] = -np.inf
        if np.logaddexp.reduce(times) > others.max():
            others[:] = -np.inf
