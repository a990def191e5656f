"""Put a corpus inside a model: look up candidates for each position, score them, and add to their logits."""

from dataclasses import asdict, dataclass
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.neighbours import Keys, Neighbours
from ngm_onnx.corpus.tables import MAX_LENGTH, Tables
from ngm_onnx.decoder import flow
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.passes import matching
from ngm_onnx.passes.corpus import candidates, features, lookup, scorer, speech
from ngm_onnx.passes.history.encodings import vocabulary_of
from ngm_onnx.passes.settings import CorpusWeights, Network, ScorerWeights, checked_strength
from ngm_onnx.passes.splice import Splice, SplicePass
from ngm_onnx.subgraphs.scorer import presence
from ngm_onnx.subgraphs.speech import conserved
from ngm_onnx.text.spelling import Spelling

_FP32 = ir.DataType.FLOAT


def check_neighbours(
    weights: ScorerWeights | CorpusWeights | None, neighbours: bool, has_encoder: bool = False
) -> None:
    if neighbours and has_encoder:
        raise NgmError(
            "--neighbours runs the model over the corpus's text alone, which an encoder-decoder cannot"
        )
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
    tables: Tables | None = None
    """Those of `index`, if they have been built already."""
    hears: bool = False
    """Whether the model transcribes speech, which has default weights of its own."""

    def __post_init__(self) -> None:
        self.strength = checked_strength(self.strength)
        self._usual = usual = (
            Network.SPEECH if self.hears else Network.NEIGHBOURS if self.keys else Network.COUNTS
        )
        self._weights = self.weights or scorer.default_weights(usual)
        check_neighbours(self._weights, self.keys is not None)
        self._plan = scorer.plan_for(self._weights)
        self.for_speech = isinstance(self._weights, ScorerWeights) and self._weights.network is Network.SPEECH

    @cached_property
    def _tables(self) -> Tables:
        return self.tables or Tables.of(self.index, self._plan)

    @cached_property
    def _neighbours(self) -> Neighbours | None:
        return self.keys and Neighbours.of(self.keys, self._tables.tokens[MAX_LENGTH:])

    def splice(self, into: Splice) -> None:
        if self._weights.is_off:
            return
        counts, logits = self._tables.token_counts, flow.static_dim(into.decoder.interface.logits, -1)
        if logits and (largest := counts.nonzero()[0][-1]) >= logits:
            raise NgmError(f"the corpus holds token {largest}, and the model has only {logits} logits")
        if self.for_speech and not into.decoder.interface.encoded:
            raise NgmError("the corpus's weights were fitted for speech, and this model has no encoder")
        counts = np.pad(counts, (0, max(vocabulary_of(into.decoder) - len(counts), 0)))
        spelling = (
            Spelling(self.index.tokenizer_file, len(counts)) if into.decoder.interface.encoded else None
        )
        size = MAX_LENGTH if self.for_speech or self._plan is scorer.MIXTURE else features.RECENT
        recent = matching.recent_text(into, size, spelling.is_text if spelling else None)
        sources = [lookup.by_counts(into, recent, self._tables, self._plan)]
        if self._neighbours:
            sources.append(lookup.by_neighbours(into, self._neighbours))
        into.replace_logits(partial(self._boosted, into, sources, recent, counts, spelling))

    def record(self, memory: Memory) -> None:
        if not self._weights.is_off:
            memory.corpus = {
                "tokens": self.index.num_tokens,
                "documents": self.index.num_documents,
                "neighbours": self.keys is not None,
                "strength": self.strength,
                "adjustable": self.adjustable,
                "pruned_to": self.pruned_to,
                "default_weights": self._weights == scorer.default_weights(self._usual),
                "weights" if isinstance(self._weights, CorpusWeights) else "scorer": asdict(self._weights),
            }

    def _boosted(
        self,
        into: Splice,
        sources: list[lookup.Source],
        recent: ir.Value,
        counts: np.ndarray,
        spelling: Spelling | None,
        logits: ir.Value,
    ) -> ir.Value:
        """`spelling` is for an encoder-decoder, whose marks get no boost."""
        in_fp32 = into.cast(logits, flow.dtype_of(logits), _FP32)
        found = candidates.gather(into, sources, in_fp32, len(counts) * self.for_speech)
        if isinstance(self._weights, CorpusWeights):
            score = scorer.mixture(into, found, self._weights)
        else:
            traits = speech.traits_of(spelling, self._tables.tokens) if spelling and self.for_speech else None
            seen = features.make(into, found, recent, counts, traits)
            score = scorer.network(into, seen, self._weights)
        present = into.call(presence, found.counts)
        if self.for_speech:
            present, score = speech.presence(into, found, present, recent), speech.limited(into, found, score)
        if spelling:
            is_text = into.op("Gather", matching.text_table(into, spelling.is_text), found.ids)
            present = into.op("Mul", present, is_text)
        score = into.op("Mul", score, matching.strength(into, self.strength, self.adjustable))
        if self.for_speech:
            score = into.call(conserved, score, found.p, present, found.tokens)
        ids, boost = (into.op("Squeeze", value, [2]) for value in (found.ids, into.op("Mul", score, present)))
        into.exposed |= {"ids": ids, "presence": present, "p": found.p}
        return matching.boosted(into, logits, ids, boost)
