"""Splice NGM in after the chosen layers."""

from dataclasses import asdict, replace

import onnx_ir as ir

from ngm_onnx.decoder.memory import Memory
from ngm_onnx.passes.recipe import NgmSettings
from ngm_onnx.passes.splice import Splice, SplicePass
from ngm_onnx.subgraphs import ngm


class NgmPass(SplicePass):
    def __init__(self, settings: NgmSettings | None = None) -> None:
        self.settings = settings or NgmSettings()

    def splice(self, into: Splice) -> None:
        ngrams, gate, scale = self.settings.ngrams, ngm.GATES[self.settings.gate], self.settings.scale
        e, seen = into.recent_embeddings(max(ngrams))
        g = into.call(
            ngm.ngram_vectors, e, seen, ngm.averaging_matrix(ngrams), [-1, len(ngrams), into.hidden_size]
        )
        directions = into.call(ngm.directions, g)

        def term(h: ir.Value) -> ir.Value:
            return into.call(ngm.term, into.call(gate, into.call(ngm.cosine, h, directions)), g, scale)

        for layer in self.settings.layers_of(into.num_layers):
            into.add_to_stream(layer, term)

    def record(self, memory: Memory) -> None:
        memory.ngm = asdict(replace(self.settings, layers=self.settings.layers_of(memory.num_layers)))
