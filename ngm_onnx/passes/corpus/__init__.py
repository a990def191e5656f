"""Put an index inside a model, and mix its ∞-gram into the logits."""

from dataclasses import asdict
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.tables import MAX_CONTINUATIONS, MAX_LENGTH, SEPARATOR, Tables
from ngm_onnx.decoder import flow
from ngm_onnx.decoder.memory import PREFIX, Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.corpus import lookup, scorer
from ngm_onnx.passes.settings import CorpusWeights
from ngm_onnx.passes.splice import Splice, SplicePass
from ngm_onnx.subgraphs import corpus


def stored_tokens(model: ir.Model) -> np.ndarray | None:
    """`Tables.tokens` of the corpus in a transformed model, if it has one."""
    table = model.graph.initializers.get(PREFIX + lookup.TOKENS_TABLE)
    return None if table is None or table.const_value is None else table.const_value.numpy()


class CorpusPass(SplicePass):
    def __init__(self, index: Index, weights: CorpusWeights | None = None) -> None:
        self.index, self.weights = index, weights or CorpusWeights()

    @cached_property
    def _tables(self) -> Tables:
        return Tables.of(self.index)

    def splice(self, into: Splice) -> None:
        if self.weights.is_off:
            return
        vocabulary, tokens = flow.static_dim(into.decoder.interface.logits, -1), self._tables.tokens
        if vocabulary and (largest := tokens.max(where=tokens != SEPARATOR, initial=0)) >= vocabulary:
            raise NgmError(f"the corpus holds token {largest}, and the model has only {vocabulary} logits")
        into.replace_logits(partial(self._mix, into, lookup.look_up(into, self._tables)))

    def record(self, memory: Memory) -> None:
        if self.weights.is_off:
            return
        memory.corpus = {
            "tokens": self.index.num_tokens,
            "documents": self.index.num_documents,
            "max_length": MAX_LENGTH,
            "max_continuations": MAX_CONTINUATIONS,
            "weights": asdict(self.weights),
        }

    def _mix(self, into: Splice, found: lookup.Candidates, logits: ir.Value) -> ir.Value:
        dtype, fp32 = flow.dtype_of(into.decoder.interface.logits), ir.DataType.FLOAT
        log_p, top = into.call(corpus.model_view, into.cast(logits, dtype, fp32), found.token)
        features = scorer.evidence(into, found, log_p, top)
        into.exposed |= features | {
            "unmixed": logits,
            "matched": found.length,
            "token": found.token,
            "share": found.share,
        }
        boost = into.cast(scorer.boost(into, found, features, log_p, self.weights), fp32, dtype)
        raised = into.op("Add", into.op("GatherElements", logits, found.token, axis=2), boost)
        return into.op("ScatterElements", logits, found.token, raised, axis=2)
