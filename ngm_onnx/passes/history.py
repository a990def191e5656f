"""Add the history layer to a decoder, and read each position's window of recent tokens from it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.finder import Decoder
from ngm_onnx.decoder.interface import State
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.builder import Builder
from ngm_onnx.subgraphs import history

_EXACT_FOR_DIGITS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_INT64 = ir.DataType.INT64
_SEQLENS_K, _TOTAL_LENGTH, _QUERY_SEQLENS = 5, 6, 16  # GroupQueryAttention's inputs


@dataclass(frozen=True)
class _Slot:
    """A new cache tensor, and the real one that it is modelled on."""

    state: State
    like: State
    heads: int
    size: int


class HistoryLayers:
    """The new inputs and outputs, which all bodies of a decoder share."""

    def __init__(self, decoder: Decoder) -> None:
        self.interface = interface = decoder.interface
        self.layers: list[list[_Slot]] = []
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
            self.layers.append(
                [_Slot(s, m, *shape) for s, m, shape in zip(states, like, shapes, strict=True)]
            )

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


class History:
    """Writes one body's tokens into the history layers, and reads windows back."""

    def __init__(self, layers: HistoryLayers, build: Builder, width: int) -> None:
        self._layers, self._interface, self._build, self._width = layers, layers.interface, build, width
        self._attention: ir.Node | None = None
        self._caches: list[tuple[ir.Value, _Slot]] = []
        """Empty where this body has no past, so that its inputs are the whole history."""
        if not layers.layers:
            return
        like = layers.layers[0][0].like
        writer = self._interface.writer(like, build.graph)
        if writer is not None and writer.op_type == "GroupQueryAttention" and like.past:
            if flow.optional_operand(writer, _QUERY_SEQLENS):
                raise NgmError("GroupQueryAttention with padded chunks (query_seqlens) is not supported")
            self._attention = writer
        has_past = like.past in flow.upstream(self._interface.output_in(build.graph, like.present))
        rows = self._embedding_rows() if self._interface.takes_embeddings else self._id_rows()
        for layer in layers.layers:
            presents = self._write(layer, [next(rows), next(rows)], has_past)
            for present, slot in zip(presents, layer, strict=True):
                declared = slot.state.present
                self._caches += [(present, slot)] * has_past
                present.type, present.shape = declared.type, declared.shape
                if declared.producer() is None:
                    present.name = declared.name
                build.graph.outputs.append(present)

    def window(self, size: int) -> tuple[ir.Value, ir.Value]:
        """Each new position's newest `size` tokens, as int64 ids or embeddings, and which of them exist."""
        build, takes_embeddings = self._build, self._interface.takes_embeddings
        position, seen = self._positions(np.arange(size))
        if not self._caches:
            return build.call(history.read_inputs, self._tokens, position), seen
        if takes_embeddings:
            parts = [
                build.call(history.read_all_heads, cache, position, [[head, 0] for head in range(slot.heads)])
                for cache, slot in self._caches
            ]
            rows = build.op("Slice", build.op("Concat", *parts, axis=3), [0], [self._width], [3])
            return build.cast(rows, self._layers.dtype, flow.dtype_of(self._tokens)), seen
        cache, slot = self._caches[0]
        digits = build.op("Cast", build.call(history.read_first_head, cache, position), to=_INT64)
        return build.call(history.from_digits, digits, history.place_values(slot.size)), seen

    @cached_property
    def _tokens(self) -> ir.Value:
        tokens = self._interface.tokens
        return tokens if self._interface.takes_embeddings else self._build.cast(tokens, tokens.dtype, _INT64)

    def _ones(self) -> ir.Value:
        build = self._build
        if not self._interface.takes_embeddings:
            return build.call(history.ones_like, self._tokens)
        return build.op("Expand", 1, build.op("Slice", build.op("Shape", self._tokens), [0], [2]))

    def _positions(self, back: np.ndarray) -> tuple[ir.Value, ir.Value]:
        build, attention, mask = self._build, self._attention, self._interface.mask
        if attention is not None and self._interface.packs_rows(attention):
            last = build.op("Cast", flow.operand(attention, _SEQLENS_K), to=_INT64)
            return build.call(history.windows_by_length, self._ones(), last, back)
        if mask is not None:
            mask = build.cast(mask, mask.dtype, _INT64)
        elif self._caches:
            mask = build.op("Expand", 1, build.op("Gather", build.op("Shape", self._caches[0][0]), [0, 2]))
        return build.call(history.windows_by_mask, self._tokens, mask or self._ones(), back)

    def _id_rows(self) -> Iterator[ir.Value]:
        """The [batch, position, heads * size] rows for each slot. Only the key's are read back."""
        rows: dict[int, ir.Value] = {}
        for slot in self._layers.layers[0]:
            if (width := slot.heads * slot.size) not in rows:
                digits = self._build.call(history.to_digits, self._tokens, history.place_values(width))
                rows[width] = self._build.cast(digits, _INT64, self._layers.dtype)
            yield rows[width]

    def _embedding_rows(self) -> Iterator[ir.Value]:
        """Consecutive columns for each slot. Past the last one they start again, as filler."""
        build, dtype = self._build, flow.dtype_of(self._tokens)
        embeddings, columns = build.cast(self._tokens, dtype, self._layers.dtype), cycle(range(self._width))
        for layer in self._layers.layers:
            for slot in layer:
                yield build.op("Gather", embeddings, list(islice(columns, slot.heads * slot.size)), axis=2)

    def _write(self, layer: list[_Slot], rows: list[ir.Value], has_past: bool) -> list[ir.Value]:
        build, pasts = self._build, [slot.state.past for slot in layer]
        if self._attention is not None:
            # No standard operator both extends a growing cache and writes a shared buffer in place.
            # The model's own attention operator does; its attention output goes unread.
            lengths = self._attention.inputs[_SEQLENS_K : _TOTAL_LENGTH + 1]
            attributes = {"num_heads": layer[0].heads, "kv_num_heads": layer[0].heads, "local_window_size": 1}
            inputs = [rows[0], *rows, *pasts, *lengths]
            node = ir.node("GroupQueryAttention", inputs, attributes, domain="com.microsoft", num_outputs=3)
            unread = build.add(node)
            unread.dtype = self._layers.dtype
            unread.shape = ir.Shape([None, None, layer[0].heads * layer[0].size])  # tells the head size
            return list(node.outputs[1:])
        presents, split = [], {}
        for slot, row, past in zip(layer, rows, pasts, strict=True):
            if row not in split or not has_past:
                split[row] = build.call(history.split_heads, row, [0, 0, slot.heads, slot.size])
            presents.append(build.op("Concat", past, split[row], axis=2) if has_past else split[row])
        return presents
