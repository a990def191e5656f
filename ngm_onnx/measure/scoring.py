"""How well a loaded model predicts given tokens, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.decoder.memory import has_memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.tokens import find_tokenizer, fingerprint

MAX_LOGITS = 2**25
"""In one step: 128 MB."""

_LONGEST_STEP = 512
_LARGE_VOCABULARY = 2**18  # assumed where the graph states none
_ROWS_AT_ONCE = 8  # these stay in the processor's cache


class Scores(NamedTuple):
    """For each token: its loss in nats, and the token that the model ranked first in its place."""

    losses: np.ndarray
    best: np.ndarray

    @classmethod
    def join(cls, parts: Iterable["Scores"]) -> "Scores":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def loaders(model: StrPath, base: StrPath | None, device: str) -> list[Callable[[], Runner]]:
    """Of a model and what to compare it with, so that only one need be in memory at a time.

    With no `base`, that is the model with its memory taken out; there is none if it has no memory.
    """
    files, load = ModelFiles.find(model), partial(Runner, model, device)
    if base is None:
        return [load, partial(load, remove_memory)] if has_memory(files.load()) else [load]
    if len({fingerprint(find_tokenizer(f.folder)) for f in (files, ModelFiles.find(base))}) > 1:
        raise NgmError(f"{model} and {base} have different vocabularies, so they cannot be compared")
    return [load, partial(Runner, base, device)]


class Scorer:
    """Scores one sequence after another. Context that it shares with the last one is not run again."""

    def __init__(self, runner: Runner) -> None:
        if runner.takes_embeddings:
            raise NgmError("this decoder takes inputs_embeds, so it cannot be given text")
        self.runner = runner
        self.inputs: dict[str, np.ndarray] = {}
        """As `Decoding.inputs`."""
        self._decoding, self._capacity, self._held = runner.start(1), 1, np.zeros(0, np.int64)

    def score(self, ids: np.ndarray, first: int = 1) -> Scores:
        """Of `ids[first:]`."""
        parts = []
        for logits in self.logits(ids[:-1], first - 1):
            parts.append(score_logits(logits, ids[first : first + len(logits)]))
            first += len(logits)
        return Scores.join(parts)

    def logits(self, ids: np.ndarray, first: int = 0) -> Iterator[np.ndarray]:
        """[position, vocabulary] from position `first` on, a few positions at a time."""
        rewinds = self.runner.layout.can_rewind and self.runner.rotary_switch is None
        if len(ids) > self._capacity or not rewinds:
            self._decoding, self._capacity, self._held = self.runner.start(len(ids)), len(ids), ids[:0]
        shared = min(first, len(self._held))
        shared = int(np.cumprod(self._held[:shared] == ids[:shared]).sum())
        self._decoding.rewind(shared)
        self._decoding.inputs = self.inputs
        fitting = MAX_LOGITS // (self.runner.vocab_size or _LARGE_VOCABULARY)
        step = min(fitting, _LONGEST_STEP) if rewinds else len(ids)
        for start in range(shared, len(ids), step):
            end = min(start + step, len(ids))
            logits = self._decoding.step(ids[None, start:end], keep=max(end - max(start, first), 1))
            self._held = ids[:end]
            if end > first:
                yield logits[0]


def score_logits(logits: np.ndarray, targets: np.ndarray) -> Scores:
    """Normalises each row itself, since a corpus memory's logits are right only up to a constant."""
    rows, best = np.arange(len(targets)), logits.argmax(1)
    top = logits[rows, best]
    losses = top.astype(np.float64) - logits[rows, targets]
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        losses[some] += np.log(np.exp(logits[some] - top[some, None]).sum(1))
    if not np.isfinite(losses).all():
        raise NgmError("the model's logits are not finite")
    return Scores(losses, best)


def perplexity_of(losses: np.ndarray) -> float:
    return float(np.exp(min(losses.mean(), 700)))  # JSON has no infinity
