"""A batch in progress. A step takes any number of tokens, and can be taken back."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from ngm_onnx.decoder.memory import STRENGTH
from ngm_onnx.errors import NgmError, first_line
from ngm_onnx.passes import head
from ngm_onnx.runtime import capture
from ngm_onnx.runtime.cache import Cache
from ngm_onnx.runtime.feeds import Encoded

if TYPE_CHECKING:
    from ngm_onnx.runtime.runner import Runner


class Decoding:
    """Its cache stays on the device."""

    def __init__(self, runner: "Runner", capacity: int, batch: int, outputs: Sequence[str]) -> None:
        self._runner, self._names = runner, ("logits", *outputs)
        self.length = 0
        """Positions so far, padding included."""
        self.inputs: dict[str, np.ndarray] = {}
        """Values for the inputs that `edit` added, whose names start with PREFIX."""
        self.encoded: Encoded = {}
        self.outputs: dict[str, np.ndarray] = {}
        """The further outputs of the last step."""
        self._mask = np.zeros((batch, capacity), np.int64)
        self._seen: np.ndarray | None = None
        """For a graph with no cache, which reads all tokens again in each step."""
        self._attach(batch, capacity)

    def step(self, tokens: np.ndarray, mask: np.ndarray | None = None, keep: int | None = None) -> np.ndarray:
        """Append [batch, new] ids, or [batch, new, width] embeddings; `mask` is 0 at their padding.

        Returns fp32 logits for every new position, or only for the `keep` that end at each row's last token.
        """
        runner, (batch, new) = self._runner, tokens.shape[:2]
        past, total = self.length, self.length + new
        if total > self._mask.shape[1]:
            raise NgmError(f"{total} positions do not fit a capacity of {self._mask.shape[1]}")
        self._mask[:, past:total] = 1 if mask is None else mask
        positions = _last_positions(batch, new, keep or new)
        if mask is not None and keep is not None:
            positions = np.maximum(positions - mask[:, ::-1].argmax(1)[:, None], 0)
        if not runner.layout.tensors:
            earlier = tokens[:, :0] if self._seen is None else self._seen[:, :past]
            tokens = self._seen = np.concatenate([earlier, tokens], axis=1)
            positions = positions + past
        feeds = runner.feeds(tokens, self._mask[:, :total]) | self.encoded | self.inputs
        if runner.strength is not None:
            feeds.setdefault(STRENGTH, np.array(runner.strength, np.float32))
        if runner.selects_positions:
            feeds[head.POSITIONS] = (
                positions if batch == 1 else positions + tokens.shape[1] * np.arange(batch)[:, None]
            )
        logits, *others = self._run(feeds, past, total)
        self.length, self.outputs = total, dict(zip(self._names[1:], others, strict=True))
        if not runner.selects_positions:
            if (positions < tokens.shape[1] - logits.shape[1]).any():
                raise NgmError("this model gives logits only for its last position")
            logits = logits[np.arange(batch)[:, None], positions - tokens.shape[1]]
        return logits.astype(np.float32, copy=False)

    def rewind(self, length: int) -> None:
        """Forget all positions from `length` on."""
        if not 0 <= length <= self.length:
            raise NgmError(f"cannot rewind {self.length} positions to {length}")
        if length < self.length and not self._runner.layout.can_rewind:
            raise NgmError("this model's cache cannot be rolled back")
        self._crop(length)
        self.length = length

    def assume(self, length: int) -> None:
        """Act as if `length` tokens had left a cache of zeros: for timing steps without a prefill."""
        self._cache.assume(length)
        self._mask[:, :length], self.length = 1, length

    def _attach(self, batch: int, capacity: int) -> None:
        self._binding = self._runner.session.io_binding()
        for name in self._names:
            self._binding.bind_output(name)
        self._cache = Cache(self._runner.layout, self._runner.session, batch, capacity)
        self._cache.bind_shared(self._binding)
        self._uncaptured = capture.run_options()
        self._replays: dict[tuple[object, ...], capture.Replay] = {}

    def _crop(self, length: int) -> None:
        self._cache.crop(self.length, length)

    def _run(self, feeds: dict[str, np.ndarray], past: int, total: int) -> Sequence[np.ndarray]:
        """The first short step of each shape runs as any other, and shows which buffers the rest need."""
        runner, capacity = self._runner, self._mask.shape[1]
        width = min(capacity, runner.context_length or capacity)
        fixed = runner.captures and past > 0 and total - past <= capture.MAX_TOKENS and total <= width
        shapes = tuple(array.shape for name, array in feeds.items() if name != "attention_mask")
        self._cache.before_step(self._binding, past, total)
        try:
            if fixed and shapes in self._replays:
                return self._replays[shapes](feeds)
            for name, array in feeds.items():
                self._binding.bind_cpu_input(name, array)
            for name in self._names:
                self._binding.bind_output(name)
            runner.session.run_with_iobinding(self._binding, self._uncaptured)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise NgmError(f"ONNX Runtime failed to run the model: {first_line(error)}") from error
        self._cache.after_step(self._binding, past)
        values = self._binding.get_outputs_as_ortvaluevector()
        results = {name: values[index].numpy() for index, name in enumerate(self._names)}
        if fixed:
            self._replays[shapes] = capture.Replay(runner.session, runner.device, self._cache, width, results)
        return list(results.values())


@lru_cache(maxsize=32)
def _last_positions(batch: int, new: int, keep: int) -> np.ndarray:
    """Kept, since a step empties the processor's caches, and each NumPy call after it takes 10 µs or more."""
    return np.tile(np.arange(new - keep, new).clip(0), (batch, 1))
