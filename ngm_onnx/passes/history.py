"""Write a step's tokens into the history layer, and read each position's window of recent tokens back."""

from collections.abc import Iterator
from functools import cached_property
from itertools import cycle, islice, repeat

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.interface import QUERY_SEQLENS, SEQLENS_K, TOTAL_LENGTH
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.history_layers import HistoryLayers, Slot
from ngm_onnx.subgraphs import history, packing

_INT64 = ir.DataType.INT64
_HUGE = 2**30


class History:
    """Writes one body's tokens into the history layers, and reads windows back."""

    def __init__(self, layers: HistoryLayers, build: Builder, width: int) -> None:
        self._layers, self._interface, self._build, self._width = layers, layers.interface, build, width
        self._attention: ir.Node | None = None
        self._last_row: ir.Value | None = None
        """Where the attention operator's write ends, if the ids are packed."""
        self._caches: list[tuple[ir.Value, Slot]] = []
        """Empty where this body has no past, so that its inputs are the whole history."""
        if not layers.layers:
            return
        like = layers.layers[0][0].like
        writer = self._interface.writer(like, build.graph)
        if writer is not None and writer.op_type == "GroupQueryAttention" and like.past:
            if flow.optional_operand(writer, QUERY_SEQLENS):
                raise NgmError("GroupQueryAttention with padded chunks (query_seqlens) is not supported")
            self._attention = writer
        has_past = like.past in flow.upstream(self._interface.output_in(build.graph, like.present))
        if self._interface.takes_embeddings:
            rows = self._embedding_rows()
        elif self._attention is not None and layers.dtype == ir.DataType.FLOAT:
            rows = self._packed_rows()  # this kernel exists only for CPUs; CUDA's keeps to its window
        else:
            rows = self._id_rows()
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
        if self._last_row is None:
            digits, places = build.call(history.read_first_head, cache, position), slot.size
        else:
            places, layout = 3, ([_HUGE, slot.size, 1], [1, _HUGE, slot.size])
            digits = build.call(packing.read, cache, position, np.arange(places)[:, None], *layout)
        return build.call(
            history.from_digits, build.op("Cast", digits, to=_INT64), history.place_values(places)
        ), seen

    @cached_property
    def _tokens(self) -> ir.Value:
        tokens = self._interface.tokens
        return tokens if self._interface.takes_embeddings else self._build.cast(tokens, tokens.dtype, _INT64)

    def _ones(self) -> ir.Value:
        build = self._build
        if not self._interface.takes_embeddings:
            return build.call(history.ones_like, self._tokens)
        return build.op("Expand", 1, build.op("Slice", build.op("Shape", self._tokens), [0], [2]))

    @cached_property
    def _place(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        assert self._attention is not None
        last = flow.origin(flow.operand(self._attention, SEQLENS_K))
        return self._build.call(
            history.place_by_length, self._ones(), self._build.cast(last, last.dtype, _INT64)
        )

    def _positions(self, back: np.ndarray) -> tuple[ir.Value, ir.Value]:
        build, attention, mask = self._build, self._attention, self._interface.mask
        if attention is not None and self._interface.packs_rows(attention):
            start, offset, _ = self._place
            return build.call(history.windows_by_length, start, offset, back)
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

    def _packed_rows(self) -> Iterator[ir.Value]:
        build, key, (start, offset, newest) = self._build, self._layers.layers[0][0], self._place
        per_row, columns = key.size // packing.PLACES, np.arange(key.size)
        row, self._last_row = build.call(packing.first_row, start, newest, per_row)
        begun = build.call(packing.begun_row, key.state.past, row)
        layout = per_row, columns // packing.PLACES, 256 ** (columns % packing.PLACES)
        head = build.call(packing.rows, self._tokens, begun, start, offset, newest, *layout)
        return repeat(build.op("Tile", head, [1, 1, key.heads]))

    def _embedding_rows(self) -> Iterator[ir.Value]:
        """Consecutive columns for each slot. Past the last one they start again, as filler."""
        build, dtype = self._build, flow.dtype_of(self._tokens)
        embeddings, columns = build.cast(self._tokens, dtype, self._layers.dtype), cycle(range(self._width))
        for layer in self._layers.layers:
            for slot in layer:
                yield build.op("Gather", embeddings, list(islice(columns, slot.heads * slot.size)), axis=2)

    def _write(self, layer: list[Slot], rows: list[ir.Value], has_past: bool) -> list[ir.Value]:
        build, pasts = self._build, [slot.state.past for slot in layer]
        if self._attention is not None:
            # No standard operator both extends a growing cache and writes a shared buffer in place.
            # The model's own attention operator does; its attention output goes unread.
            last, total = self._attention.inputs[SEQLENS_K : TOTAL_LENGTH + 1]
            attributes = {"num_heads": layer[0].heads, "kv_num_heads": layer[0].heads, "local_window_size": 1}
            inputs = [rows[0], *rows, *pasts, self._last_row or last, total]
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
