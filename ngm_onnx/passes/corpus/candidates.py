"""The candidates: every token that some source holds, with its count in all of them."""

from typing import NamedTuple

import onnx_ir as ir

from ngm_onnx.passes.corpus.lookup import Source
from ngm_onnx.passes.splice import Splice
from ngm_onnx.subgraphs import corpus, scorer


class Candidates(NamedTuple):
    """A token may stand several times, and then has the same evidence and the same boost each time."""

    sources: list[Source]
    ids: ir.Value
    """[batch, position, candidate], in int32. The others are [batch, position, kind or 1, candidate or 1]."""
    tokens: ir.Value
    counts: ir.Value
    totals: ir.Value
    p: ir.Value
    top_p: ir.Value


def gather(into: Splice, sources: list[Source], logits: ir.Value) -> Candidates:
    def joined(values: list[ir.Value], axis: int) -> ir.Value:
        return into.op("Concat", *values, axis=axis) if len(values) > 1 else values[0]

    tokens = joined([source.token for source in sources], axis=3)
    counts = joined(
        [into.call(corpus.tally, tokens, source.token, source.weight) for source in sources], axis=2
    )
    ids = into.op("Squeeze", into.op("Cast", tokens, to=ir.DataType.INT32), [2])
    totals = joined([source.total for source in sources], axis=2)
    return Candidates(sources, ids, tokens, counts, totals, *into.call(scorer.model_view, logits, ids))
