"""The cache of one batch, kept on the device and bound to the session by address."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.cache import Role, State
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.errors import NgmError
from ngm_onnx.runtime.providers import open_session


@dataclass(frozen=True)
class Tensor:
    """One cache tensor, as the graph declares it."""

    past: str
    present: str
    dtype: ir.DataType
    dims: tuple[int, ...]
    """Of one row of the batch, when no token has been seen."""
    kind: str
    """shared: one buffer is written in place. growing: two take turns. opaque: the runtime allocates."""
    window: int = 0
    """Of a shared buffer that evicts old positions once it is full."""

    @classmethod
    def of(cls, state: State) -> "Tensor":
        past = state.declared
        named = (str(past.name), str(state.present.name), flow.dtype_of(past))
        if state.role is not Role.SELF:
            if past.shape is None:
                raise NgmError(f"the graph does not state the shape of {past.name}")
            return cls(*named, tuple(dim if isinstance(dim, int) else 0 for dim in past.shape[1:]), "opaque")
        heads, size = state.row_shape
        kind = "shared" if state.can_share else "growing"
        return cls(*named, (heads, 0, size), kind, state.window)

    def shape(self, batch: int, length: int) -> tuple[int, ...]:
        return (batch, self.dims[0], length, self.dims[2])


class Layout:
    """A model's cache tensors on a device."""

    def __init__(self, interface: Interface, device: str) -> None:
        self.device = device
        self.tensors = [Tensor.of(state) for state in interface.states if state.past]
        self.growing = [tensor for tensor in self.tensors if tensor.kind == "growing"]
        # CUDA takes only a buffer of exactly the window's size, so there the evicted rows are gone.
        evicts = device == "cuda" and any(tensor.window for tensor in self.tensors)
        self.can_rewind = not evicts and all(tensor.kind != "opaque" for tensor in self.tensors)

    @cached_property
    def cropper(self) -> ort.InferenceSession:
        """Cuts each growing tensor to `length`, on the device."""
        length = ir.val("length", ir.DataType.INT64, [1])
        start, axis = (ir.node("Constant", [], {"value_ints": [number]}) for number in (0, 2))
        pasts = [ir.val(tensor.past, tensor.dtype) for tensor in self.growing]
        presents = [ir.val(tensor.present, tensor.dtype) for tensor in self.growing]
        nodes = [
            ir.node("Slice", [past, start.outputs[0], length, axis.outputs[0]], outputs=[present])
            for past, present in zip(pasts, presents, strict=True)
        ]
        graph = ir.Graph([length, *pasts], presents, nodes=[start, axis, *nodes], opset_imports={"": 18})
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # a second pool's threads would spin against the model's
        return open_session(ir.Model(graph, ir_version=8), self.device, options)


class Cache:
    """Room for `capacity` positions in each of `batch` rows."""

    def __init__(self, layout: Layout, binding: ort.IOBinding, batch: int, capacity: int) -> None:
        self._layout, self._binding, self._batch = layout, binding, batch
        self._buffers: list[ort.OrtValue] = []
        self._turns: list[tuple[int, int]] = []
        self._opaque: dict[Tensor, ort.OrtValue] = {}
        for tensor in layout.tensors:
            if tensor.kind == "shared":
                is_exact = tensor.window and layout.device == "cuda"
                rows = tensor.window if is_exact else max(capacity, tensor.window)
                address = self._allocate(tensor, rows)
                self._bind(binding, tensor, (address, rows), (address, rows))
            elif tensor.kind == "growing":
                self._turns.append((self._allocate(tensor, capacity), self._allocate(tensor, capacity)))
            else:
                zeros = np.zeros((batch, *tensor.dims), tensor.dtype.numpy())
                self._opaque[tensor] = ort.OrtValue.ortvalue_from_numpy(zeros, layout.device)

    def crop(self, held: int, length: int) -> None:
        """A shared buffer needs nothing: the next step writes over what was dropped."""
        if self._turns and 0 < length < held:
            binding = self._layout.cropper.io_binding()
            binding.bind_cpu_input("length", np.array([length]))
            self._take_turn(binding, held, length)
            self._layout.cropper.run_with_iobinding(binding)

    def before_step(self, past: int, total: int) -> None:
        self._take_turn(self._binding, past, total)
        for tensor, value in self._opaque.items():
            self._binding.bind_ortvalue_input(tensor.past, value)
            self._binding.bind_output(tensor.present, self._layout.device)

    def after_step(self) -> None:
        if self._opaque:  # they were bound last
            self._opaque = dict(
                zip(self._opaque, self._binding.get_outputs()[-len(self._opaque) :], strict=True)
            )

    def clear(self) -> None:
        """Writing the zeros makes the system back each page with real memory."""
        for buffer in self._buffers:
            buffer.update_inplace(np.zeros(buffer.shape(), np.uint8))

    def _take_turn(self, binding: ort.IOBinding, past: int, total: int) -> None:
        for tensor, (source, target) in zip(self._layout.growing, self._turns, strict=True):
            self._bind(binding, tensor, (source, past), (target, total))
        self._turns = [(target, source) for source, target in self._turns]

    def _bind(
        self, binding: ort.IOBinding, tensor: Tensor, past: tuple[int, int], present: tuple[int, int]
    ) -> None:
        """`past` and `present` are an address and a length."""
        on = (self._layout.device, 0, int(tensor.dtype))
        binding.bind_input(tensor.past, *on, tensor.shape(self._batch, past[1]), past[0])
        binding.bind_output(tensor.present, *on, tensor.shape(self._batch, present[1]), present[0])

    def _allocate(self, tensor: Tensor, rows: int) -> int:
        size = math.prod(tensor.shape(self._batch, rows)) * tensor.dtype.bitwidth // 8
        self._buffers.append(ort.OrtValue.ortvalue_from_numpy(np.zeros(size, np.uint8), self._layout.device))
        return self._buffers[-1].data_ptr()
