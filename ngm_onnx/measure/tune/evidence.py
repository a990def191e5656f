"""What the scorer sees, read out of the running graph: so a fit is to the very features that it will get."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.folders import StrPath
from ngm_onnx.measure.scoring import score_logits
from ngm_onnx.passes.corpus import CorpusPass
from ngm_onnx.passes.ngm import NgmPass
from ngm_onnx.passes.settings import NgmSettings
from ngm_onnx.passes.taps import tap_exposed
from ngm_onnx.runtime.feeds import Encoded
from ngm_onnx.runtime.runner import Runner


class Evidence(NamedTuple):
    """A row for each distinct candidate of each predicted token. A token's candidates lie together."""

    features: np.ndarray
    """The candidate's own, then its position's."""
    present: np.ndarray
    p: np.ndarray
    wanted: np.ndarray
    """The probability that each should get: 1 for the token that came."""
    position: np.ndarray
    base_losses: np.ndarray
    """For each position, also one with no candidate."""

    @classmethod
    def join(cls, parts: Sequence["Evidence"]) -> "Evidence":
        starts = np.cumsum([0, *(len(part.base_losses) for part in parts)])
        moved = (
            part._replace(position=part.position + start) for part, start in zip(parts, starts, strict=False)
        )
        return cls(*map(np.concatenate, zip(*moved, strict=True)))


class Observer:
    def __init__(
        self, model: StrPath, ngm: NgmSettings | None, corpus: CorpusPass, device: str = "cpu"
    ) -> None:
        """The corpus has strength 0, so that the logits are those that the scorer starts from."""
        self.runner = Runner(model, device, partial(_add, ngm, replace(corpus, strength=0)))
        self._conserves = corpus.for_speech

    def observe(self, ids: np.ndarray, encoded: Encoded | None = None, first: int = 1) -> Evidence:
        """Of `ids[first:]`."""
        decoding = self.runner.start(len(ids), 1, ["candidate", "position", "ids", "presence", "p"], encoded)
        logits, targets = decoding.step(ids[None, :-1])[0, first - 1 :], ids[first:]
        seen = {name: value[0, first - 1 :] for name, value in decoding.outputs.items()}
        position, slot = np.nonzero(seen["presence"][:, 0])
        _, distinct = np.unique(
            position << 32 | seen["ids"][position, slot].astype(np.int64), return_index=True
        )
        position, slot = position[distinct], slot[distinct]
        found = Evidence(
            np.hstack([seen["candidate"][position, :, slot], seen["position"][position, :, 0]]),
            seen["presence"][position, 0, slot],
            seen["p"][position, 0, slot],
            (seen["ids"][position, slot] == targets[position]).astype(np.float32),
            position,
            score_logits(logits, targets).losses,
        )
        return _among_candidates(found) if self._conserves else found


def _among_candidates(seen: Evidence) -> Evidence:
    """Where probability only moves among the candidates, they are all there is to a position's loss, and
    nothing can be done for a token that is none of them."""
    mass, came = (np.bincount(seen.position, column)[seen.position] for column in (seen.p, seen.wanted))
    within = seen._replace(p=(seen.p / mass).astype(np.float32))
    return Evidence._make([*(column[came > 0] for column in within[:-1]), seen.base_losses])


def with_only(ngm: NgmSettings | None, corpus: CorpusPass, model: ir.Model) -> None:
    """Give a loaded model these memories in place of its own."""
    remove_memory(model)
    corpus(model)
    if ngm:
        NgmPass(ngm)(model)


def _add(ngm: NgmSettings | None, corpus: CorpusPass, model: ir.Model) -> None:
    with_only(ngm, corpus, model)
    tap_exposed(model)
