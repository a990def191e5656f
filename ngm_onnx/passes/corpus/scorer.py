"""Weigh the candidates' evidence, and add the result to their logits."""

import numpy as np
import onnx_ir as ir

from ngm_onnx.passes.corpus.lookup import Candidates
from ngm_onnx.passes.settings import CorpusWeights
from ngm_onnx.passes.splice import Splice
from ngm_onnx.subgraphs import corpus


def evidence(into: Splice, found: Candidates, log_p: ir.Value, top: ir.Value) -> dict[str, ir.Value]:
    """Each feature, under the name of its weight."""
    purity = into.call(corpus.expectation, found.weight, found.share)
    return {
        "length": into.call(corpus.log_count, found.length),
        "count": into.call(corpus.log_count, found.occurrences),
        "sparse": into.call(corpus.is_sparse, purity),
        "purity": into.op("Mul", purity, into.op("Log", found.looked_at)),
        "confidence": top,
        "agreement": into.call(corpus.expectation, found.weight, into.op("Exp", log_p)),
    }


def boost(
    into: Splice, found: Candidates, features: dict[str, ir.Value], log_p: ir.Value, weights: CorpusWeights
) -> ir.Value:
    column = np.array([[getattr(weights, name)] for name in features])
    odds = into.call(
        corpus.log_odds, found.length, into.op("Concat", *features.values(), axis=2), weights.bias, column
    )
    return into.call(corpus.boost, odds, found.share, log_p)
