"""Declare the history layer: new cache inputs and outputs, modelled on a real layer's."""

import re
from dataclasses import dataclass

import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.finder import Decoder
from ngm_onnx.decoder.interface import State
from ngm_onnx.errors import NgmError
from ngm_onnx.subgraphs import history

_EXACT_FOR_DIGITS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


@dataclass(frozen=True)
class Slot:
    """A new cache tensor, and the real one that it is modelled on."""

    state: State
    like: State
    heads: int
    size: int


class HistoryLayers:
    """The new inputs and outputs, which all bodies of a decoder share."""

    def __init__(self, decoder: Decoder) -> None:
        self.interface = interface = decoder.interface
        self.layers: list[list[Slot]] = []
        if not interface.states:
            return
        mask, tokens = interface.mask, interface.tokens
        symbolic = interface.is_cached and mask is not None and flow.static_dim(mask, 1) is None
        if symbolic and mask and mask.shape and tokens.shape and mask.shape[1] == tokens.shape[1]:
            # A merged export declares this falsely, and the runtime would size our buffers by it.
            mask.shape = ir.Shape([mask.shape[0], "total_sequence_length"])
        candidates = [layer for layer in interface.cache_layers() if len(layer) == 2]
        if not candidates:
            raise NgmError(
                f"the cache cannot hold the history: {interface.states[0].declared.name} is not a key or "
                "value of shape [batch, heads, positions, size] that Concat or an attention operator extends"
            )
        like = min(reversed(candidates), key=lambda layer: interface.window_of(layer[0]))
        self.dtype = flow.dtype_of(like[0].declared)
        if types := {flow.dtype_of(state.present) for state in like} - {self.dtype}:
            raise NgmError(
                f"the cache goes in as {self.dtype} and comes out as {types.pop()}: a faulty export"
            )
        if self.dtype not in _EXACT_FOR_DIGITS:
            raise NgmError(f"a quantised cache ({self.dtype.numpy()}) cannot hold the history exactly")
        shapes = [interface.row_shape(state) for state in like]
        if shapes[0][1] < 3 or (flow.static_dim(interface.logits, -1) or 0) > history.MAX_VOCABULARY:
            raise NgmError("the history needs a head size of 3 or more and at most 16,777,216 token ids")
        width = decoder.hidden_size if interface.takes_embeddings else 1
        for extra in range(-(-width // sum(heads * size for heads, size in shapes))):
            states = [self._declare(state, decoder.num_layers + extra) for state in like]
            self.layers.append([Slot(s, m, *shape) for s, m, shape in zip(states, like, shapes, strict=True)])

    def _declare(self, like: State, layer: int) -> State:
        def twin(value: ir.Value, new: ir.Value) -> ir.Value:
            new.name = re.sub(r"\d+", str(layer), str(value.name), count=1)
            new.type, new.shape = value.type, value.shape and value.shape.copy()
            if new.shape and self.interface.window_of(like):
                new.shape[2] = f"history_{new.shape[2]}"  # equal symbols would promise equal lengths
            return new

        if like.layer < 0:
            raise NgmError(f"cannot name the next cache layer: {like.declared.name} has no number in it")
        graph, present = self.interface.graph, ir.Value()
        if len(self.interface.bodies()) > 1 and (switch := like.present.producer()):
            switch.resize_outputs(len(switch.outputs) + 1)
            present = switch.outputs[-1]
            graph.outputs.append(present)
        state = State(like.past and twin(like.past, ir.Value()), twin(like.present, present))
        if state.past:
            graph.inputs.append(state.past)
        return state
