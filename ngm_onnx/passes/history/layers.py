"""Declare the history's cache tensors, modelled on a real layer's."""

import math
import re
from dataclasses import dataclass

import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.cache import State
from ngm_onnx.decoder.finder import Decoder
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.errors import NgmError
from ngm_onnx.subgraphs import history

_EXACT_FOR_DIGITS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


@dataclass(frozen=True)
class Slot:
    """A new cache tensor, and the real one that it is modelled on."""

    past: ir.Value | None
    present: ir.Value
    like: State
    dtype: ir.DataType
    heads: int
    size: int


def declare_layers(decoder: Decoder, of_embeddings: bool, added: int) -> list[Slot]:
    """A key and a value for each new layer: one layer for ids, or enough for an embedding.

    They come after the `added` layers of any other history.
    """
    interface = decoder.interface
    if not interface.states:
        return []
    _free_the_masks_length(interface)
    like = _model_layer(interface)
    capacity = sum(math.prod(state.row_shape) for state in like)
    count = math.ceil(decoder.hidden_size / capacity) if of_embeddings else 1
    slots = [
        _slot(state, decoder.first_history_layer + added + extra) for extra in range(count) for state in like
    ]
    interface.graph.inputs.extend(slot.past for slot in slots if slot.past)
    return slots


def _free_the_masks_length(interface: Interface) -> None:
    """Some exports falsely declare the mask as long as the ids, and the runtime would size buffers by it."""
    mask, tokens = interface.mask, interface.tokens
    if not (interface.is_cached and mask and mask.shape and tokens.shape):
        return
    if flow.static_dim(mask, 1) is None and mask.shape[1] == tokens.shape[1]:
        mask.shape = ir.Shape([mask.shape[0], "total_sequence_length"])


def _model_layer(interface: Interface) -> list[State]:
    """The last attention layer that keeps every position, or else the last of all."""
    candidates = [layer for layer in interface.cache_layers() if len(layer) == 2]
    if not candidates:
        raise NgmError(
            f"the cache cannot hold the history: {interface.states[0].declared.name} is not a key or "
            "value of shape [batch, heads, positions, size] that Concat, a scatter or an "
            "attention operator writes"
        )
    key, value = min(reversed(candidates), key=lambda layer: layer[0].window)
    dtype = flow.dtype_of(key.declared)
    if others := {flow.dtype_of(key.present), flow.dtype_of(value.present)} - {dtype}:
        raise NgmError(f"the cache goes in as {dtype} and comes out as {others.pop()}: a faulty export")
    if dtype not in _EXACT_FOR_DIGITS:
        raise NgmError(f"a quantised cache ({dtype.numpy()}) cannot hold the history exactly")
    if (
        key.row_shape[1] < history.DIGITS
        or (flow.static_dim(interface.logits, -1) or 0) > history.MAX_VOCABULARY
    ):
        raise NgmError("the history needs a head size of 3 or more and at most 16,777,216 token ids")
    if key.layer < 0:
        raise NgmError(f"cannot name the next cache layer: {key.declared.name} has no number in it")
    return [key, value]


def _slot(like: State, layer: int) -> Slot:
    def twin(value: ir.Value) -> ir.Value:
        name, shape = re.sub(r"\d+", str(layer), str(value.name), count=1), value.shape and value.shape.copy()
        if shape and like.window:
            shape[2] = f"history_{shape[2]}"  # equal symbols would promise equal lengths
        return ir.Value(name=name, type=value.type, shape=shape)

    return Slot(
        like.past and twin(like.past), twin(like.present), like, flow.dtype_of(like.declared), *like.row_shape
    )
