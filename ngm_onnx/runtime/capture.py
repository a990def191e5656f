"""CUDA graphs: record a short step's kernels once, then replay them with a single launch.

A replay runs no host code, so each step of a shape must have the same sizes at the same addresses.
That takes a cache of shared buffers, and a mask that is padded to a fixed width.
"""

import weakref
from collections.abc import Sequence
from itertools import count

import numpy as np
import onnxruntime as ort

from ngm_onnx.decoder.attention import only_bounds_attention
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.runtime.cache import Layout

MAX_TOKENS = 17
"""The longest step that is captured: a token and a draft of 16."""

_UNCAPTURED = -1
_graph_ids = count(1)


def can_capture(interface: Interface, layout: Layout) -> bool:
    """Whether steps can have fixed shapes. ONNX Runtime has rules of its own, and applies them on loading."""
    # To capture a step, ONNX Runtime runs it several times, and a window would evict rows in each.
    fixed = layout.tensors and all(tensor.kind == "shared" and not tensor.window for tensor in layout.tensors)
    if not fixed or interface.mask is None:
        return False
    return all(
        node.op_type == "ReduceSum" or (node.op_type == "Shape" and only_bounds_attention(node.outputs[0]))
        for node in interface.mask.consumers()
    )


def run_options(graph_id: int = _UNCAPTURED) -> ort.RunOptions:
    """A session that can capture does so in each run that is not told otherwise."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


class Replay:
    """The buffers and the graph for steps of one shape, modelled on a step that has just run."""

    def __init__(
        self, session: ort.InferenceSession, device: str, width: int, outputs: dict[str, np.ndarray]
    ) -> None:
        self._session, self._device, self._width = session, device, width
        self._inputs: dict[str, ort.OrtValue] = {}
        self._outputs = {name: self._buffer(array) for name, array in outputs.items()}
        self._options = run_options(graph_id := next(_graph_ids))
        if release := getattr(session, "release_captured_graph", None):
            weakref.finalize(self, release, graph_id).atexit = False

    def __call__(self, binding: ort.IOBinding, feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        """`binding` already holds the cache."""
        for name, array in feeds.items():
            if name == "attention_mask":
                array = np.pad(array, [(0, 0), (0, self._width - array.shape[1])])
            if name in self._inputs:
                self._inputs[name].update_inplace(array)
            else:
                self._inputs[name] = self._buffer(array)
            binding.bind_ortvalue_input(name, self._inputs[name])
        for name, value in self._outputs.items():
            binding.bind_ortvalue_output(name, value)
        self._session.run_with_iobinding(binding, self._options)
        return [np.array(value.numpy()) for value in self._outputs.values()]

    def _buffer(self, like: np.ndarray) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_numpy(like.copy(), self._device)
