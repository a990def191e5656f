"""Graph capture on a GPU: record a short step's kernels once, then replay them with a single launch.

A replay runs no host code, so each step of a shape must have the same sizes at the same addresses.
That takes a cache of shared buffers, and a mask that is padded to a fixed width.
"""

import weakref
from collections.abc import Sequence
from itertools import count

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ngm_onnx.decoder.attention import only_bounds_attention
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.runtime.cache import Cache, Layout
from ngm_onnx.runtime.providers import to_device, to_host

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
    return _only_counted(interface.mask)


def _only_counted(mask: ir.Value) -> bool:
    """Whether padding the mask with zeros changes nothing."""
    return all(
        node.op_type == "ReduceSum"
        or (node.op_type == "Cast" and _only_counted(node.outputs[0]))
        or (node.op_type == "Shape" and only_bounds_attention(node.outputs[0]))
        for node in mask.consumers()
    )


def run_options(graph_id: int = _UNCAPTURED) -> ort.RunOptions:
    """A session that can capture does so in each run that is not told otherwise."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


class Replay:
    """The buffers and the graph for steps of one shape, modelled on a step that has just run."""

    def __init__(
        self,
        session: ort.InferenceSession,
        device: str,
        cache: Cache,
        width: int,
        outputs: dict[str, np.ndarray],
    ) -> None:
        self._session, self._device, self._width = session, device, width
        self._inputs: dict[str, ort.OrtValue] = {}
        self._outputs = [(self._buffer(array), array) for array in outputs.values()]
        self._binding = session.io_binding()
        for name, (value, _) in zip(outputs, self._outputs, strict=True):
            self._binding.bind_ortvalue_output(name, value)
        cache.bind_shared(self._binding)
        self._options = run_options(graph_id := next(_graph_ids))
        if release := getattr(session, "release_captured_graph", None):
            weakref.finalize(self, release, graph_id).atexit = False

    def __call__(self, feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        for name, array in feeds.items():
            if name == "attention_mask":
                array = np.pad(array, [(0, 0), (0, self._width - array.shape[1])])
            if name in self._inputs:
                self._inputs[name].update_inplace(array)
            else:
                self._inputs[name] = self._buffer(array)
                self._binding.bind_ortvalue_input(name, self._inputs[name])
        self._session.run_with_iobinding(self._binding, self._options)
        return [to_host(value, like) for value, like in self._outputs]

    def _buffer(self, like: np.ndarray) -> ort.OrtValue:
        return to_device(like.copy(), self._session, self._device)
