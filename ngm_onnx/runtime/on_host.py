"""Decoding with the cache in NumPy arrays: for a graph of fixed shapes, and for another runtime."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ngm_onnx.errors import NgmError
from ngm_onnx.runtime.decoding import Decoding

if TYPE_CHECKING:
    from ngm_onnx.runtime.runner import Runner


class OnHost(Decoding):
    def _attach(self, batch: int, capacity: int) -> None:
        self._pasts = {tensor.past: tensor.empty(batch) for tensor in self._runner.layout.tensors}

    def _crop(self, length: int) -> None:
        if length < self.length:
            self._pasts = {name: rows[:, :, :length] for name, rows in self._pasts.items()}

    def _run(self, feeds: dict[str, np.ndarray], past: int, total: int) -> Sequence[np.ndarray]:
        return self._infer(feeds | self._pasts)

    def _infer(self, feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        tensors = self._runner.layout.tensors
        results = self._runner.infer([*self._names, *(tensor.present for tensor in tensors)], feeds)
        self._pasts = {t.past: rows for t, rows in zip(tensors, results[len(self._names) :], strict=True)}
        return results[: len(self._names)]


class Padded(OnHost):
    """One sequence in a graph of fixed shapes. A short step gets filler, which is then taken back."""

    def __init__(self, runner: "Runner", capacity: int, batch: int, outputs: Sequence[str]) -> None:
        assert runner.fixed is not None
        self._fixed = fixed = runner.fixed
        if batch > 1:
            raise NgmError("a graph of fixed shapes is run with one sequence at a time")
        if fixed.appends and fixed.past and not {"attention_mask", "position_ids"} <= runner.feeds.names:
            raise NgmError(
                "a cache of a fixed length cannot start empty without attention_mask and position_ids"
            )
        super().__init__(runner, capacity + (fixed.step or 0), fixed.batch or 1, outputs)

    def step(self, tokens: np.ndarray, mask: np.ndarray | None = None, keep: int | None = None) -> np.ndarray:
        runner, size, new = self._runner, self._fixed.step, tokens.shape[1]
        if self.length + new > (runner.context_length or self.length + new):
            raise NgmError(
                f"{self.length + new} tokens do not fit this graph, which takes {runner.context_length}"
            )
        width = new if size is None else size if runner.layout.tensors else size - self.length
        steps = []
        for start in range(0, new, width):
            part = tokens[:, start : start + width]
            logits = super().step(_padded(part, 1, width).repeat(len(self._mask), 0))
            self.rewind(self.length - width + part.shape[1])
            end = part.shape[1] - width or None
            by_token = {
                name: value.reshape(len(logits), size or width, -1) for name, value in self.outputs.items()
            }
            steps.append({name: value[:1, -width:end] for name, value in (by_token | {"": logits}).items()})
        self.outputs = {name: np.concatenate([step[name] for step in steps], 1) for name in steps[0]}
        return self.outputs.pop("")[:, -(keep or new) :]

    def _run(self, feeds: dict[str, np.ndarray], past: int, total: int) -> Sequence[np.ndarray]:
        """Between steps, a cache is held without its padding."""
        fixed, pasts = self._fixed, self._pasts
        before = fixed.past - past if fixed.past and fixed.appends else 0
        if fixed.past:
            pasts = {name: _padded(rows, 2, fixed.past, before) for name, rows in pasts.items()}
        if (mask := feeds.get("attention_mask")) is not None:
            feeds["attention_mask"] = _padded(mask, 1, fixed.mask or before + total, before)
        results = self._infer(feeds | pasts)
        self._pasts = {name: rows[:, :, before : before + total] for name, rows in self._pasts.items()}
        return results


def _padded(array: np.ndarray, axis: int, size: int, before: int = 0) -> np.ndarray:
    after = size - before - array.shape[axis]
    return np.pad(array, [(before, after) if at == axis else (0, 0) for at in range(array.ndim)])
