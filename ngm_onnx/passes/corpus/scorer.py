"""The two scorers: what each needs of the corpus, its features by name, and its boost for each candidate."""

import json
from dataclasses import asdict
from importlib.resources import files

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.neighbours import SHARPNESS
from ngm_onnx.corpus.tables import MAX_LENGTH, Plan
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.corpus.candidates import Candidates
from ngm_onnx.passes.corpus.lookup import table
from ngm_onnx.passes.settings import CorpusWeights, ScorerWeights
from ngm_onnx.passes.splice import Splice
from ngm_onnx.subgraphs import corpus, scorer

NETWORK = Plan(
    {"1": (1, 1), "2": (2, 2), "3": (3, 3), "4": (4, 4), "6": (6, 6), "long": (8, MAX_LENGTH)},
    block=32,
    followers=12,
)
MIXTURE = Plan({"longest": (1, MAX_LENGTH)}, block=64, followers=64, spaced=True)

RECENT = 256
"""Tokens that tell whether a text is like the corpus, and whether it has already said otherwise."""
_LONGEST_ECHO = 4

_PSEUDOCOUNT = 0.3
_LEAST_DOUBT = 1e-3
_SLOTS = NETWORK.block + 1 + len(NETWORK.orders) * NETWORK.followers


def plan_for(weights: ScorerWeights | CorpusWeights | None) -> Plan:
    return MIXTURE if isinstance(weights, CorpusWeights) else NETWORK


def default_weights(neighbours: bool) -> ScorerWeights:
    """Fitted by benchmarks/fit_scorer.py."""
    stored = files(__package__) / ("neighbours.json" if neighbours else "counts.json")
    return ScorerWeights(**json.loads(stored.read_text(encoding="utf-8")))


def feature_names(neighbours: bool) -> tuple[list[str], list[str]]:
    """Of a candidate and of a position, in the order in which `network` makes them. Order 0 is unigrams."""
    kinds = [*NETWORK.orders, *(SHARPNESS if neighbours else ())]
    count, expected, share = (
        [f"{name}_{kind}" for kind in (*kinds, 0)] for name in ("count", "expected", "share")
    )
    sizes = [
        *(f"total_{kind}" for kind in (*kinds, 0)),
        *(f"top_{kind}" for kind in kinds),
        "match",
        "recent",
    ]
    others = [
        "doubt",
        "confidence",
        *(f"recent_{trait}" for trait in ("count", "known", "commoner", "rarer")),
    ]
    others += [f"agreement_{order}" for order in NETWORK.orders] + ["echo"] + ["cosine"] * neighbours
    return [*count, *expected, "log_p", *share, "p", "echoed"], [*sizes, *others]


def network(into: Splice, found: Candidates, weights: ScorerWeights, counted: np.ndarray) -> ir.Value:
    """`counted` has each id's count in the corpus."""
    of_candidate, of_position = feature_names(weights.uses_neighbours)
    if odd := {*of_candidate, *of_position}.symmetric_difference(weights.hidden):
        raise NgmError(f"the scorer's features are not those of this ngm_onnx: see {min(odd)!r}")
    by_counts, *by_neighbours = found.sources
    token_counts, size = table(into, "token_counts", counted), float(counted.sum(dtype=float))
    unigrams = into.op("Unsqueeze", into.op("Gather", token_counts, found.ids), [2])
    counts = into.op("Concat", found.counts, unigrams, axis=2)
    totals = into.op(
        "Concat", found.totals, into.op("Max", by_counts.best, max(size, float(MAX_LENGTH))), axis=2
    )
    offsets = [[_PSEUDOCOUNT]] * of_candidate.index("log_p") + [[0.0]]
    echo, echoed = _echo(into, found)
    candidate = into.call(scorer.candidate_features, counts, totals, found.p, echoed, offsets)

    traits = into.call(scorer.token_traits, token_counts, size, float(len(counted)))
    recent, means = into.call(scorer.familiarity, *into.recent_ids(RECENT, ir.DataType.INT32), traits)
    own_p = into.op("Slice", found.p, [0], [_SLOTS], [3]) if by_neighbours else found.p
    agreement = into.call(scorer.agreement, by_counts.weight, by_counts.total, own_p)
    tops, doubt = into.call(scorer.largest, found.counts), into.op("Sub", _LEAST_DOUBT, found.top_p)
    sizes = into.op(
        "Log", into.op("Add", into.op("Concat", totals, tops, by_counts.best, recent, doubt, axis=2), 1.0)
    )
    position = into.op(
        "Concat",
        sizes,
        found.top_p,
        means,
        agreement,
        echo,
        *(source.best for source in by_neighbours),
        axis=2,
    )

    into.exposed |= {"candidate": candidate, "position": position}
    first = (np.array([weights.hidden[name] for name in names]) for names in (of_candidate, of_position))
    return into.call(
        scorer.network, candidate, position, *first, weights.bias, np.array(weights.output)[:, None]
    )


def _echo(into: Splice, found: Candidates) -> tuple[ir.Value, ir.Value]:
    context = into.call(corpus.context, *into.recent_ids(RECENT, ir.DataType.INT32))
    lengths, distances = np.arange(_LONGEST_ECHO)[:, None], np.arange(RECENT - _LONGEST_ECHO)[None]
    places = (where.astype(np.int32) for where in (lengths, distances + 1 + lengths, distances))
    ranks = (length - distances / RECENT for length in (_LONGEST_ECHO, lengths))
    return into.call(scorer.echo, context, found.tokens, *places, *ranks)


def mixture(into: Splice, found: Candidates, weights: CorpusWeights) -> ir.Value:
    (source,) = found.sources
    share, count, sparse, purity, agreement = into.call(
        scorer.mixture_features, source.weight, found.counts, found.totals, found.p, float(MIXTURE.followers)
    )
    length = into.op("Log", into.op("Max", source.best, 1.0))
    features = {"length": length, "count": count, "sparse": sparse, "purity": purity}
    features |= {"confidence": found.top_p, "agreement": agreement}
    terms = into.op(
        "Mul", into.op("Concat", *features.values(), axis=2), [[asdict(weights)[name]] for name in features]
    )
    return into.call(
        scorer.mixture, into.op("Add", into.op("ReduceSum", terms, [2]), weights.bias), share, found.p
    )
