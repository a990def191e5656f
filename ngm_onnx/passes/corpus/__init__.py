"""Put a corpus inside a model: look up candidates for each position, score them, and add to their logits."""

from dataclasses import asdict, dataclass
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.neighbours import Keys, Neighbours
from ngm_onnx.corpus.tables import MAX_LENGTH, Tables
from ngm_onnx.decoder import flow
from ngm_onnx.decoder.memory import STRENGTH, Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.corpus import candidates, lookup, scorer
from ngm_onnx.passes.history.encodings import vocabulary_of
from ngm_onnx.passes.settings import CorpusWeights, ScorerWeights, checked_strength
from ngm_onnx.passes.splice import Splice, SplicePass
from ngm_onnx.subgraphs.scorer import presence

_FP32 = ir.DataType.FLOAT


def check_neighbours(weights: ScorerWeights | CorpusWeights | None, neighbours: bool) -> None:
    if weights and weights.uses_neighbours != neighbours:
        fitted = "without" if neighbours else "with"
        raise NgmError(f"the corpus's weights were fitted {fitted} --neighbours, and work only so")


@dataclass
class CorpusPass(SplicePass):
    """`weights` are by default the ones that ship. With `keys`, neighbours are candidates too.

    `strength` scales what is added. If `adjustable`, it is also an optional input of the graph.
    """

    index: Index
    weights: ScorerWeights | CorpusWeights | None = None
    keys: Keys | None = None
    strength: float = 1.0
    adjustable: bool = False
    pruned_to: int | str | None = None
    """The size that `index` was cut down to, for the record."""

    def __post_init__(self) -> None:
        self.strength = checked_strength(self.strength)
        self._weights = self.weights or scorer.default_weights(neighbours=self.keys is not None)
        check_neighbours(self._weights, self.keys is not None)
        self._plan = scorer.plan_for(self._weights)

    @cached_property
    def _tables(self) -> Tables:
        return Tables.of(self.index, self._plan)

    @cached_property
    def _neighbours(self) -> Neighbours | None:
        return self.keys and Neighbours.of(self.keys, self._tables.tokens[MAX_LENGTH:])

    def splice(self, into: Splice) -> None:
        if self._weights.is_off:
            return
        logits, largest = (
            flow.static_dim(into.decoder.interface.logits, -1),
            self._tables.token_counts.nonzero()[0][-1],
        )
        if logits and largest >= logits:
            raise NgmError(f"the corpus holds token {largest}, and the model has only {logits} logits")
        if self._plan is scorer.NETWORK:  # the widest window first, so that the others are cut from it
            into.recent_ids(scorer.RECENT, ir.DataType.INT32)
        sources = [lookup.by_counts(into, self._tables, self._plan)]
        if self._neighbours:
            sources.append(lookup.by_neighbours(into, self._neighbours))
        into.replace_logits(partial(self._boosted, into, sources))

    def record(self, memory: Memory) -> None:
        if not self._weights.is_off:
            memory.corpus = {
                "tokens": self.index.num_tokens,
                "documents": self.index.num_documents,
                "neighbours": self.keys is not None,
                "strength": self.strength,
                "adjustable": self.adjustable,
                "pruned_to": self.pruned_to,
                "default_weights": self.weights is None,
                "weights" if isinstance(self._weights, CorpusWeights) else "scorer": asdict(self._weights),
            }

    def _boosted(self, into: Splice, sources: list[lookup.Source], logits: ir.Value) -> ir.Value:
        dtype = flow.dtype_of(logits)
        found = candidates.gather(into, sources, into.cast(logits, dtype, _FP32))
        if isinstance(self._weights, CorpusWeights):
            score = scorer.mixture(into, found, self._weights)
        else:
            counts = self._tables.token_counts
            counts = np.pad(counts, (0, max(vocabulary_of(into.decoder) - len(counts), 0)))
            score = scorer.network(into, found, self._weights, counts)
        present = into.call(presence, found.counts)
        into.exposed |= {"ids": found.ids, "presence": present, "p": found.p}
        boost = into.op("Squeeze", into.op("Mul", into.op("Mul", score, present), self._strength(into)), [2])
        raised = into.op(
            "Add", into.op("GatherElements", logits, found.ids, axis=2), into.cast(boost, _FP32, dtype)
        )
        return into.op("ScatterElements", logits, found.ids, raised, axis=2)

    def _strength(self, into: Splice) -> ir.Value:
        graph = into.model.graph
        if STRENGTH not in graph.initializers:
            value = ir.tensor(np.array(self.strength, np.float32), name=STRENGTH)
            graph.register_initializer(ir.val(STRENGTH, _FP32, [], const_value=value))
            if self.adjustable:
                graph.inputs.append(graph.initializers[STRENGTH])
        return graph.initializers[STRENGTH]
