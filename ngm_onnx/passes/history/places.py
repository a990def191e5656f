"""Where a step's tokens, and the windows before them, lie in the cache."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.attention import GroupedAttention
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.passes.builder import Builder
from ngm_onnx.subgraphs import history

_INT64 = ir.DataType.INT64


class Places:
    def __init__(self, build: Builder, interface: Interface, attention: GroupedAttention | None) -> None:
        self._build, self._interface, self.attention = build, interface, attention
        tokens = interface.tokens
        self.tokens = tokens if interface.takes_embeddings else build.cast(tokens, tokens.dtype, _INT64)

    @cached_property
    def step(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Where the attention operator starts to write, each token's offset from there, and the last."""
        assert self.attention is not None
        last = flow.origin(self.attention.last_position)
        return self._build.call(
            history.place_by_length, self._ones(), self._build.cast(last, last.dtype, _INT64)
        )

    def windows(self, back: np.ndarray, cache: ir.Value | None) -> tuple[ir.Value, ir.Value]:
        """The positions of the tokens so far `back` from each new one, and which of those exist."""
        build, mask = self._build, self._interface.mask
        if self.attention and self._interface.closes_gaps:
            return build.call(history.windows_by_length, *self.step[:2], back)
        if mask is not None:
            mask = build.cast(mask, mask.dtype, _INT64)
        elif cache is not None:
            mask = build.op("Expand", 1, build.op("Gather", build.op("Shape", cache), [0, 2]))
        return build.call(history.windows_by_mask, self.tokens, mask or self._ones(), back)

    def _ones(self) -> ir.Value:
        build = self._build
        if not self._interface.takes_embeddings:
            return build.call(history.ones_like, self.tokens)
        return build.op("Expand", 1, build.op("Slice", build.op("Shape", self.tokens), [0], [2]))
