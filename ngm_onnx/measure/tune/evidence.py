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

    def observe(self, ids: np.ndarray) -> Evidence:
        decoding = self.runner.start(len(ids), outputs=["candidate", "position", "ids", "presence", "p"])
        losses = score_logits(decoding.step(ids[None, :-1])[0], ids[1:]).losses
        seen = {name: value[0] for name, value in decoding.outputs.items()}
        position, slot = np.nonzero(seen["presence"][:, 0])
        _, first = np.unique(position << 32 | seen["ids"][position, slot].astype(np.int64), return_index=True)
        position, slot = position[first], slot[first]
        features = np.hstack([seen["candidate"][position, :, slot], seen["position"][position, :, 0]])
        came = (seen["ids"][position, slot] == ids[1:][position]).astype(np.float32)
        return Evidence(
            features,
            seen["presence"][position, 0, slot],
            seen["p"][position, 0, slot],
            came,
            position,
            losses,
        )


def _add(ngm: NgmSettings | None, corpus: CorpusPass, model: ir.Model) -> None:
    remove_memory(model)
    corpus(model)
    if ngm:
        NgmPass(ngm)(model)
    tap_exposed(model)
