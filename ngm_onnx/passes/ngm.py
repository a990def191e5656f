"""Splice NGM in after the chosen layers."""

from dataclasses import asdict, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder.memory import Memory
from ngm_onnx.passes.settings import NgmSettings
from ngm_onnx.passes.splice import Splice, SplicePass
from ngm_onnx.subgraphs import ngm


class NgmPass(SplicePass):
    def __init__(self, settings: NgmSettings | None = None) -> None:
        self.settings = settings or NgmSettings()

    def splice(self, into: Splice) -> None:
        g = into.exposed["g"] = self.vectors(into)
        unit_g = _unit(into, g)

        def term(layer: int, h: ir.Value) -> ir.Value:
            return into.call(ngm.term, self.gate(into, layer, h, unit_g), g, self.settings.scale)

        for layer in self.settings.layers_of(into.num_layers):
            into.add_by_position(layer, partial(term, layer))

    def vectors(self, into: Splice) -> ir.Value:
        """g, as [batch, position, size, width]."""
        ngrams = self.settings.ngrams
        return into.call(
            ngm.ngram_vectors, *into.recent_embeddings(max(ngrams)), ngm.averaging_matrix(ngrams)
        )

    def gate(self, into: Splice, layer: int, h: ir.Value, unit_g: ir.Value) -> ir.Value:
        """The weight of each size's g after a layer, as [batch, position, 1, size]."""
        cosine = into.call(ngm.cosine, _unit(into, h), unit_g)
        gate = into.call(getattr(ngm, f"{self.settings.gate}_gate"), cosine)
        into.exposed |= {f"h.{layer}": h, f"gate.{layer}": gate}
        return gate

    def record(self, memory: Memory) -> None:
        memory.ngm = asdict(replace(self.settings, layers=self.settings.layers_of(memory.num_layers)))


def _unit(into: Splice, vectors: ir.Value) -> ir.Value:
    return into.call(ngm.unit, vectors, np.full(into.hidden_size, into.hidden_size**-0.5))
