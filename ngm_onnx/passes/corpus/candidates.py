"""The candidates: every token that some source holds, with its count in all of them."""

from typing import NamedTuple

import onnx_ir as ir

from ngm_onnx.passes.corpus.lookup import Source
from ngm_onnx.passes.splice import Splice
from ngm_onnx.subgraphs import corpus, scorer, speech

FAVOURITES = 24
"""For speech, so many of the model's likeliest tokens are candidates too."""


class Candidates(NamedTuple):
    """A token may stand several times, and then has the same evidence and the same boost each time.

    Each value is [batch, position, kind or 1, candidate or 1].
    """

    sources: list[Source]
    ids: ir.Value
    """In int32."""
    tokens: ir.Value
    counts: ir.Value
    totals: ir.Value
    p: ir.Value
    top_p: ir.Value
    bar: ir.Value | None
    """The p above which a token is a favourite."""
    favourites: int


def gather(into: Splice, sources: list[Source], logits: ir.Value, favour_among: int = 0) -> Candidates:
    """For favourites, `favour_among` is the number of logits."""

    def joined(values: list[ir.Value], axis: int) -> ir.Value:
        return into.op("Concat", *values, axis=axis) if len(values) > 1 else values[0]

    p, slots, bar = into.call(scorer.probabilities, logits), [source.token for source in sources], None
    if count := min(FAVOURITES + 1, favour_among):
        numbers = into.op("Range", 0.0, float(favour_among), 1.0)
        favourites, bar = into.call(speech.favourites, p, numbers, [count])
        slots.append(favourites)
    tokens = joined(slots, axis=3)
    counts = joined(
        [into.call(corpus.tally, tokens, source.token, source.weight) for source in sources], axis=2
    )
    ids = into.op("Cast", tokens, to=ir.DataType.INT32)
    totals = joined([source.total for source in sources], axis=2)
    own_p, top_p = into.call(scorer.model_view, p, ids)
    return Candidates(sources, ids, tokens, counts, totals, own_p, top_p, bar, count)
