"""Put a list of terms inside a model: raise the logits of the tokens that start one, or go on with one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.terms import Prefix, TermTables
from ngm_onnx.decoder import flow
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.passes import matching
from ngm_onnx.passes.history.encodings import vocabulary_of
from ngm_onnx.passes.settings import checked_strength
from ngm_onnx.passes.splice import Splice, SplicePass
from ngm_onnx.passes.terms import weights
from ngm_onnx.subgraphs import terms
from ngm_onnx.text.spelling import Spelling

_JUST_SAID = 8  # tokens


@dataclass
class TermsPass(SplicePass):
    """`tokenizer` is the model's, or its folder. `strength` and `adjustable` are as in `CorpusPass`."""

    terms: Sequence[str]
    tokenizer: StrPath
    strength: float = 1.0
    adjustable: bool = False

    def __post_init__(self) -> None:
        self.strength, self._weights = checked_strength(self.strength), weights.default_weights()
        # A model may have several graphs, and a graph two bodies.
        self._tables = cache(lambda size: TermTables.of(self._boosts, size))
        self._is_text = cache(lambda size: Spelling(self.tokenizer, size).is_text)

    @cached_property
    def _boosts(self) -> dict[Prefix, dict[int, float]]:
        if not (steps := weights.steps_of(self.terms, self.tokenizer)):
            raise NgmError("the model's tokenizer has no tokens for any of the terms")
        return weights.boosts(steps, self._weights)

    def splice(self, into: Splice) -> None:
        size, has_encoder = vocabulary_of(into.decoder), into.decoder.interface.encoded
        logits = flow.static_dim(into.decoder.interface.logits, -1)
        if (largest := max(map(max, self._boosts.values()))) >= (logits or size):
            raise NgmError(f"a term holds token {largest}, and the model has only {logits} logits")
        tables = self._tables(logits or size)
        is_text = self._is_text(size) if has_encoder else None
        recent = matching.recent_text(into, max(tables.longest_prefix, _JUST_SAID), is_text)
        strength = matching.strength(into, self.strength, self.adjustable)
        starts = into.op("Mul", into.exact_table("terms/starts", tables.starts), strength)
        said = into.call(terms.taken_back, recent, np.arange(_JUST_SAID, dtype=np.int32), starts)
        into.replace_logits(partial(_started, into, starts))
        into.replace_logits(lambda logits: matching.boosted(into, logits, *said))
        into.replace_logits(partial(_continued, into, tables, strength, recent))

    def record(self, memory: Memory) -> None:
        settings = {"strength": self.strength, "adjustable": self.adjustable, "weights": self._weights}
        memory.terms = settings | {"terms": list(self.terms)}


def _started(into: Splice, boost: ir.Value, logits: ir.Value) -> ir.Value:
    if not flow.static_dim(into.decoder.interface.logits, -1):
        boost = into.op("Slice", boost, [0], into.op("Gather", into.op("Shape", logits), [2]))
    return into.op("Add", logits, into.cast(boost, ir.DataType.FLOAT, flow.dtype_of(logits)))


def _continued(
    into: Splice, tables: TermTables, strength: ir.Value, recent: ir.Value, logits: ir.Value
) -> ir.Value:
    leaf = matching.search(into, "terms", tables.levels, matching.newest(into, recent, tables.longest_prefix))
    first, last, tokens, boosts = (
        into.exact_table(f"terms/{name}", getattr(tables, name))
        for name in ("first", "last", "tokens", "boosts")
    )
    count = np.arange(tables.most_followers, dtype=np.int32)
    ids, boost = into.call(terms.followers, leaf, first, last, count, tokens, boosts)
    return matching.boosted(into, logits, ids, into.op("Mul", boost, strength))
