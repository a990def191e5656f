"""The work that is measured: a prefill or a decode step, on random tokens."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.runtime.runner import Runner

DECODE_SPAN = 32
"""Decode steps go through this many positions up to a case's length, and then start again."""


@dataclass(frozen=True)
class Case:
    phase: str
    """prefill or decode."""
    length: int
    batch: int
    all_logits: bool = False

    def __str__(self) -> str:
        return f"{self.phase} of {self.batch} x {self.length:,} tokens"


@dataclass(frozen=True)
class Side:
    """The model or its base."""

    graph: Path
    device: str
    threads: int = 0
    without_memory: bool = False

    def load(self) -> Runner:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.threads
        # Idle threads spin for a while, and would take the cores from the other side's step.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return Runner(self.graph, self.device, remove_memory if self.without_memory else None, options)


class Work:
    """Call it to do one prefill or step. `prepare` must come first, and is not to be timed."""

    def __init__(self, runner: Runner, case: Case) -> None:
        self._case, self._decoding = case, runner.start(case.length, case.batch)
        self._runner, self._rng = runner, np.random.default_rng(0)
        self._tokens: np.ndarray
        self._decoding.assume(case.length)

    def prepare(self) -> None:
        case, runner = self._case, self._runner
        if case.phase == "prefill":
            self._decoding.assume(0)
        elif self._decoding.length == case.length:
            self._decoding.assume(max(case.length - DECODE_SPAN, 1))
        shape = (case.batch, case.length if case.phase == "prefill" else 1)
        if runner.embedding_width:
            self._tokens = self._rng.normal(0, 0.1, (*shape, runner.embedding_width)).astype(np.float32)
        else:
            self._tokens = self._rng.integers(runner.vocab_size or 256, size=shape)

    def __call__(self) -> None:
        self._decoding.step(self._tokens, keep=None if self._case.all_logits else 1)
