"""The cache of one batch, kept on the device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.cache import Role, State
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.errors import NgmError
from ngm_onnx.runtime.providers import open_session, to_device


@dataclass(frozen=True)
class Tensor:
    """One cache tensor, as the graph declares it."""

    past: str
    present: str
    dtype: ir.DataType
    dims: tuple[int, ...]
    """Of one row of the batch, when no token has been seen."""
    kind: str
    """shared: one buffer is written in place. growing: each step makes a longer one. cross: the first
    step makes it from an encoder's output. opaque: any other."""
    window: int = 0
    """Of a shared buffer that evicts old positions once it is full."""

    @classmethod
    def of(cls, state: State) -> "Tensor":
        past, present = state.declared, str(state.present.name)
        if state.role is not Role.SELF:
            return cls.opaque(past, present, "opaque")
        heads, size = state.row_shape
        kind = "shared" if state.can_share else "growing"
        return cls(str(past.name), present, flow.dtype_of(past), (heads, 0, size), kind, state.window)

    @classmethod
    def opaque(cls, past: ir.Value, present: str, kind: str) -> "Tensor":
        if past.shape is None:
            raise NgmError(f"the graph does not state the shape of {past.name}")
        dims = tuple(dim if isinstance(dim, int) else 0 for dim in past.shape[1:])
        return cls(str(past.name), present, flow.dtype_of(past), dims, kind)

    def empty(self, batch: int) -> np.ndarray:
        return np.zeros((batch, *self.dims), self.dtype.numpy())

    def shape(self, batch: int, length: int) -> tuple[int, ...]:
        return (batch, self.dims[0], length, self.dims[2])


class Layout:
    """A model's cache tensors on a device."""

    def __init__(self, interface: Interface, device: str) -> None:
        self.device = device
        self.tensors = [Tensor.of(state) for state in interface.states if state.past]
        self.growing = [tensor for tensor in self.tensors if tensor.kind == "growing"]
        # A GPU takes only a buffer of exactly the window's size, so there the evicted rows are gone.
        evicts = device != "cpu" and any(tensor.window for tensor in self.tensors)
        outputs = {str(value.name).partition(".")[2]: str(value.name) for value in interface.graph.outputs}
        self.cross = [
            Tensor.opaque(past, outputs[suffix], "cross")
            for past in interface.encoded
            if (suffix := str(past.name).partition(".")[2]) and suffix in outputs
        ]
        """Those of an encoder's output that the decoder makes itself, in its first step."""
        self.can_rewind = not (evicts or interface.encoded) and all(
            tensor.kind != "opaque" for tensor in self.tensors
        )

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
    """Room for `capacity` positions in each of `batch` rows.

    A growing tensor takes turns between two buffers, which are bound by address. WebGPU has no addresses,
    so there, as for an opaque tensor, the runtime allocates each step's output, and it is handed back.
    """

    def __init__(self, layout: Layout, session: ort.InferenceSession, batch: int, capacity: int) -> None:
        self._layout, self._session, self._batch = layout, session, batch
        self._shared: dict[Tensor, ort.OrtValue] = {}
        self._turns: dict[Tensor, tuple[ort.OrtValue, ort.OrtValue]] = {}
        self._handed_back: dict[Tensor, ort.OrtValue] = {}
        for tensor in (*layout.tensors, *layout.cross):
            if tensor.kind == "shared":
                is_exact = tensor.window and layout.device != "cpu"
                self._shared[tensor] = self._zeros(
                    tensor, tensor.window if is_exact else max(capacity, tensor.window)
                )
            elif tensor.kind == "growing" and layout.device != "webgpu":
                self._turns[tensor] = self._zeros(tensor, capacity), self._zeros(tensor, capacity)
            else:
                self._handed_back[tensor] = ort.OrtValue.ortvalue_from_numpy(tensor.empty(batch))

    def bind_shared(self, binding: ort.IOBinding) -> None:
        for tensor, buffer in self._shared.items():
            shape, on = buffer.shape(), (self._layout.device, 0, int(tensor.dtype))
            if tensor.dtype == ir.DataType.BFLOAT16:  # NumPy has no such type, so the buffer says uint16
                binding.bind_input(tensor.past, *on, shape, buffer.data_ptr())
                binding.bind_output(tensor.present, *on, shape, buffer.data_ptr())
            else:
                binding.bind_ortvalue_input(tensor.past, buffer)
                binding.bind_ortvalue_output(tensor.present, buffer)

    def crop(self, held: int, length: int) -> None:
        """A shared buffer needs nothing: the next step writes over what was dropped."""
        if self._layout.growing and length < held and (length or self._handed_back):
            binding = self._layout.cropper.io_binding()
            binding.bind_cpu_input("length", np.array([length]))
            self.before_step(binding, held, length)
            self._layout.cropper.run_with_iobinding(binding)
            self.after_step(binding)

    def before_step(self, binding: ort.IOBinding, past: int, total: int) -> None:
        for tensor, (source, target) in self._turns.items():
            on = (self._layout.device, 0, int(tensor.dtype))
            binding.bind_input(tensor.past, *on, tensor.shape(self._batch, past), source.data_ptr())
            binding.bind_output(tensor.present, *on, tensor.shape(self._batch, total), target.data_ptr())
            self._turns[tensor] = target, source
        for tensor, value in self._handed_back.items():
            binding.bind_ortvalue_input(tensor.past, value)
            binding.bind_output(tensor.present, self._layout.device)

    def after_step(self, binding: ort.IOBinding, past: int = 0) -> None:
        if count := len(self._handed_back):  # they were bound last
            made = zip(self._handed_back, binding.get_outputs()[-count:], strict=True)
            self._handed_back |= {
                tensor: value for tensor, value in made if tensor.kind != "cross" or not past
            }

    def assume(self, length: int) -> None:
        """Zeros for so many positions. Writing them makes the system back each page with real memory."""
        buffers = [
            *self._shared.items(),
            *((tensor, b) for tensor, pair in self._turns.items() for b in pair),
        ]
        for tensor, buffer in buffers:
            buffer.update_inplace(np.zeros(buffer.shape(), _stored_as(tensor)))
        for tensor in filter(self._handed_back.get, self._layout.growing):
            self._handed_back[tensor] = self._zeros(tensor, length)

    def _zeros(self, tensor: Tensor, rows: int) -> ort.OrtValue:
        zeros = np.zeros(tensor.shape(self._batch, rows), _stored_as(tensor))
        return to_device(zeros, self._session, self._layout.device)


def _stored_as(tensor: Tensor) -> np.dtype:
    return np.dtype(np.uint16) if tensor.dtype == ir.DataType.BFLOAT16 else tensor.dtype.numpy()
