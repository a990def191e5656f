"""Put an index inside a model, and mix its ∞-gram into the logits."""

from dataclasses import asdict, astuple
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.tables import BLOCK, MAX_CONTINUATIONS, MAX_LENGTH, SEPARATOR, Tables
from ngm_onnx.decoder import flow
from ngm_onnx.decoder.memory import PREFIX, Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.recipe import CorpusWeights
from ngm_onnx.passes.splice import Splice, SplicePass
from ngm_onnx.subgraphs import corpus

_TOKENS_TABLE = "corpus/tokens"
_NEVER = -1e30  # the log-odds of no match


def stored_tokens(model: ir.Model) -> np.ndarray | None:
    """`Tables.tokens` of the corpus in a transformed model, if it has one."""
    table = model.graph.initializers.get(PREFIX + _TOKENS_TABLE)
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
        context = into.call(corpus.context, *into.recent_ids(MAX_LENGTH))
        vocabulary, tokens = flow.static_dim(into.decoder.interface.logits, -1), self._tables.tokens
        if vocabulary and (largest := tokens.max(where=tokens != SEPARATOR, initial=0)) >= vocabulary:
            raise NgmError(f"the corpus holds token {largest}, and the model has only {vocabulary} logits")
        into.replace_logits(partial(self._mix, into, context))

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

    def _mix(self, into: Splice, context: ir.Value, logits: ir.Value) -> ir.Value:
        interface = into.decoder.interface
        rows = (
            into.table("corpus/positions", self._tables.positions),
            into.table(_TOKENS_TABLE, self._tables.tokens),
        )
        length, first, count = self._find(into, into.op("Cast", context, to=ir.DataType.INT32), rows)
        slots = np.arange(MAX_CONTINUATIONS)
        token, weight, share, taken = into.call(corpus.continuations, first, count, *rows, slots, len(slots))

        dtype, fp32 = flow.dtype_of(interface.logits), ir.DataType.FLOAT
        log_p, top = into.call(corpus.model_view, into.cast(logits, dtype, fp32), token)
        features = into.call(corpus.features, count, taken, weight, share, log_p, top)
        bias, per_length, *others = astuple(self.weights)
        by_length = [_NEVER, *(bias + per_length * np.log(np.arange(1, MAX_LENGTH + 1)))]
        log_odds = into.call(corpus.log_odds, length, features, by_length, np.array(others)[:, None])
        boost = into.cast(into.call(corpus.boost, log_odds, share, log_p), fp32, dtype)
        raised = into.op("Add", into.op("GatherElements", logits, token, axis=2), boost)
        return into.op("ScatterElements", logits, token, raised, axis=2)

    def _find(self, into: Splice, context: ir.Value, rows: tuple[ir.Value, ir.Value]) -> tuple[ir.Value, ...]:
        """The longest match's length, first row and count."""
        lengths, node = np.arange(MAX_LENGTH), into.value(0)
        for depth, keys in enumerate(self._tables.levels):
            level = into.table(f"corpus/level.{depth}", keys)
            node = into.call(
                corpus.descend, context, node, level, 2.0 ** lengths[::-1, None], keys.shape[1] + 1
            )
        block, row = into.call(corpus.block_rows, node, BLOCK, np.arange(BLOCK + 1))
        back = (lengths + 1).astype(np.int32)
        shared = into.call(corpus.match_lengths, context, row, *rows, back, 1.0 * lengths, float(MAX_LENGTH))
        reach = into.table("corpus/reach", self._tables.reach.reshape(-1, 2))
        return into.call(
            corpus.longest_match, shared, block, row, reach, [*range(BLOCK + 1), 0, BLOCK], MAX_LENGTH + 1
        )
