"""Find each position's longest match in the corpus, and the tokens that follow it: the candidates."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.tables import BLOCK, MAX_CONTINUATIONS, MAX_LENGTH, Tables
from ngm_onnx.passes.splice import Splice
from ngm_onnx.subgraphs import corpus

TOKENS_TABLE = "corpus/tokens"


class Candidates(NamedTuple):
    """[batch, position, 1] for the match, and [batch, position, candidate] for what follows it."""

    length: ir.Value
    occurrences: ir.Value
    token: ir.Value
    weight: ir.Value
    share: ir.Value
    looked_at: ir.Value


def look_up(into: Splice, tables: Tables) -> Candidates:
    context = into.op("Cast", into.call(corpus.context, *into.recent_ids(MAX_LENGTH)), to=ir.DataType.INT32)
    text = into.table("corpus/positions", tables.positions), into.table(TOKENS_TABLE, tables.tokens)
    lengths, node = np.arange(MAX_LENGTH), into.value(0)
    halving = 2.0 ** lengths[::-1, None]
    for depth, keys in enumerate(tables.levels):
        level, fanout = into.table(f"corpus/level.{depth}", keys), keys.shape[1] + 1
        node = into.call(corpus.descend, context, node, level, halving, fanout)
    block, row = into.call(corpus.block_rows, node, BLOCK, np.arange(BLOCK + 1))
    back = (lengths + 1).astype(np.int32)
    shared = into.call(corpus.match_lengths, context, row, *text, back, 1.0 * lengths, float(MAX_LENGTH))
    reach, rows_then_edges = (
        into.table("corpus/reach", tables.reach.reshape(-1, 2)),
        [*range(BLOCK + 1), 0, BLOCK],
    )
    length, first, count = into.call(
        corpus.longest_match, shared, block, row, reach, rows_then_edges, MAX_LENGTH + 1
    )
    slots = np.arange(MAX_CONTINUATIONS)
    return Candidates(length, count, *into.call(corpus.continuations, first, count, *text, slots, len(slots)))
