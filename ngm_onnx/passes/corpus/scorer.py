"""The two scorers: what each needs of the corpus, and its boost for each candidate."""

import json
from dataclasses import asdict
from importlib.resources import files

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.tables import MAX_LENGTH, Plan
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.corpus import features
from ngm_onnx.passes.corpus.candidates import Candidates
from ngm_onnx.passes.settings import CorpusWeights, Network, ScorerWeights
from ngm_onnx.passes.splice import Splice
from ngm_onnx.subgraphs import scorer

MIXTURE = Plan({"longest": (1, MAX_LENGTH)}, block=64, followers=64, spaced=True)


def plan_for(weights: ScorerWeights | CorpusWeights | None) -> Plan:
    return MIXTURE if isinstance(weights, CorpusWeights) else features.PLAN


def default_weights(network: Network) -> ScorerWeights:
    """Fitted by benchmarks/fit_scorer.py and fit_speech.py."""
    stored = files(__package__) / f"{network.value}.json"
    return ScorerWeights(**json.loads(stored.read_text(encoding="utf-8")))


def network(into: Splice, seen: features.Features, weights: ScorerWeights) -> ir.Value:
    of_candidate, of_position = features.names(weights.network)
    if odd := {*of_candidate, *of_position}.symmetric_difference(weights.hidden):
        raise NgmError(f"the scorer's features are not those of this ngm_onnx: see {min(odd)!r}")
    into.exposed |= seen._asdict()
    first = (np.array([weights.hidden[name] for name in names]) for names in (of_candidate, of_position))
    return into.call(scorer.network, *seen, *first, weights.bias, np.array(weights.output)[:, None])


def mixture(into: Splice, found: Candidates, weights: CorpusWeights) -> ir.Value:
    (source,) = found.sources
    share, count, sparse, purity, agreement = into.call(
        scorer.mixture_features, source.weight, found.counts, found.totals, found.p, float(MIXTURE.followers)
    )
    length = into.op("Log", into.op("Max", source.best, 1.0))
    named = {"length": length, "count": count, "sparse": sparse, "purity": purity}
    named |= {"confidence": found.top_p, "agreement": agreement}
    terms = into.op(
        "Mul", into.op("Concat", *named.values(), axis=2), [[asdict(weights)[name]] for name in named]
    )
    return into.call(
        scorer.mixture, into.op("Add", into.op("ReduceSum", terms, [2]), weights.bias), share, found.p
    )
