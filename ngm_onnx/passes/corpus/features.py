"""What a network sees of each candidate and of each position. The names are in the order of the values."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.neighbours import SHARPNESS
from ngm_onnx.corpus.tables import MAX_LENGTH, Plan
from ngm_onnx.passes import matching
from ngm_onnx.passes.corpus.candidates import Candidates
from ngm_onnx.passes.corpus.lookup import table
from ngm_onnx.passes.corpus.speech import TRAITS
from ngm_onnx.passes.settings import Network
from ngm_onnx.passes.splice import Splice
from ngm_onnx.subgraphs import scorer, speech

PLAN = Plan(
    {"1": (1, 1), "2": (2, 2), "3": (3, 3), "4": (4, 4), "6": (6, 6), "long": (8, MAX_LENGTH)},
    block=32,
    followers=12,
)
RECENT = 256
"""Tokens that tell whether a text is like the corpus, and whether it has already said otherwise."""

_LONGEST_ECHO = 4
_PSEUDOCOUNT = 0.3
_LEAST_DOUBT = 1e-3
_SLOTS = PLAN.block + 1 + len(PLAN.orders) * PLAN.followers
_FAMILIARITY = ("count", "known", "commoner", "rarer")
_WORD_STARTS = 3


class Features(NamedTuple):
    candidate: ir.Value
    """[batch, position, feature, candidate]"""
    position: ir.Value
    """[batch, position, feature, 1]"""


def names(network: Network) -> tuple[list[str], list[str]]:
    """Of a candidate and of a position. Order 0 is unigrams."""
    kinds = [*PLAN.orders, *(SHARPNESS if network is Network.NEIGHBOURS else ())]
    count, expected, share, total = (
        [f"{name}_{kind}" for kind in (*kinds, 0)] for name in ("count", "expected", "share", "total")
    )
    candidate = [*count, *expected, "log_p", *share, "p"]
    position = [*total, *(f"top_{kind}" for kind in kinds), "match", "recent", "doubt", "confidence"]
    position += [f"recent_{trait}" for trait in _FAMILIARITY] + [f"agreement_{n}" for n in PLAN.orders]
    if network is Network.SPEECH:
        position += [f"word_ends_{n}" for n in PLAN.orders] + [f"word_began_{n}" for n in range(_WORD_STARTS)]
        return [*candidate, *TRAITS], position
    return [*candidate, "echoed"], [*position, "echo"] + ["cosine"] * (network is Network.NEIGHBOURS)


def make(
    into: Splice, found: Candidates, recent: ir.Value, counted: np.ndarray, spelling: np.ndarray | None
) -> Features:
    """`counted` has each id's count in the corpus. For speech, `spelling` has its TRAITS."""
    by_counts, *by_neighbours = found.sources
    own = _echo(into, found, recent) if spelling is None else _of_speech(into, found, recent, spelling)
    token_counts, size = table(into, "token_counts", counted), float(counted.sum(dtype=float))
    counts = into.op("Concat", found.counts, into.op("Gather", token_counts, found.ids), axis=2)
    whole = into.op("Max", by_counts.best, max(size, float(MAX_LENGTH)))  # the size, in the right shape
    totals = into.op("Concat", found.totals, whole, axis=2)
    kinds = 1 + sum(len(source.kinds) for source in found.sources)
    offsets = [[_PSEUDOCOUNT]] * (2 * kinds) + [[0.0]]
    candidate = into.call(scorer.candidate_features, counts, totals, found.p, own.candidate, offsets)

    unseen = np.zeros((1, 1 + len(_FAMILIARITY)))
    traits = into.call(scorer.token_traits, token_counts, size, float(len(counted)), unseen)
    length, means = into.call(scorer.familiarity, recent, traits)
    tops, doubt = into.call(scorer.largest, found.counts), into.op("Sub", _LEAST_DOUBT, found.top_p)
    sizes = into.op("Concat", totals, tops, by_counts.best, length, doubt, axis=2)
    position = [into.op("Log", into.op("Add", sizes, 1.0)), found.top_p, means]
    position += [_over_followers(into, found, found.p), own.position, *(s.best for s in by_neighbours)]
    return Features(candidate, into.op("Concat", *position, axis=2))


def _over_followers(into: Splice, found: Candidates, of_candidates: ir.Value) -> ir.Value:
    by_counts = found.sources[0]
    if found.tokens is not by_counts.token:
        of_candidates = into.op("Slice", of_candidates, [0], [_SLOTS], [3])
    return into.call(scorer.over_followers, by_counts.weight, by_counts.total, of_candidates)


def _echo(into: Splice, found: Candidates, recent: ir.Value) -> Features:
    lengths, distances = np.arange(_LONGEST_ECHO)[:, None], np.arange(RECENT - _LONGEST_ECHO)[None]
    places = (where.astype(np.int32) for where in (lengths, distances + 1 + lengths, distances))
    ranks = (length - distances / RECENT for length in (_LONGEST_ECHO, lengths))
    echo, echoed = into.call(scorer.echo, recent, found.tokens, *places, *ranks)
    return Features(echoed, echo)


def _of_speech(into: Splice, found: Candidates, recent: ir.Value, spelling: np.ndarray) -> Features:
    traits = table(into, "spelling", spelling)
    starts_word = into.op("Gather", traits, 0, axis=1)
    ends = _over_followers(into, found, into.op("Gather", starts_word, found.ids))
    last = into.op("Cast", matching.newest(into, recent, _WORD_STARTS), to=ir.DataType.INT32)
    began = into.op("Gather", into.op("Concat", starts_word, [1.0], axis=0), last)  # as UNSEEN does
    return Features(into.call(speech.spelling, found.ids, traits), into.op("Concat", ends, began, axis=2))
