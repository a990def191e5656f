"""Find what speaks for which token at each position: in the corpus's counts, and among its neighbours."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus import neighbours as near
from ngm_onnx.corpus.tables import MAX_LENGTH, Plan, Tables
from ngm_onnx.passes import matching
from ngm_onnx.passes.splice import Splice
from ngm_onnx.passes.stored_corpus import TABLE
from ngm_onnx.subgraphs import corpus, neighbours, ngm

NEIGHBOURS_TOTAL = 50.0
"""The neighbours weigh as much as so many occurrences."""


class Source(NamedTuple):
    """Slots that each hold a token. Every value starts with [batch, position]."""

    kinds: list[str]
    """The kinds of evidence that it gives."""
    token: ir.Value
    """[1, slot]"""
    weight: ir.Value
    """[kind, slot]: how often the slot counts."""
    total: ir.Value
    """[kind, 1]"""
    best: ir.Value
    """[1, 1]: the length of the longest match, or the cosine of the nearest neighbour."""


def table(into: Splice, name: str, array: np.ndarray) -> ir.Value:
    return into.exact_table(TABLE.format(name), array)


def by_counts(into: Splice, recent: ir.Value, tables: Tables, plan: Plan) -> Source:
    context, lengths = matching.newest(into, recent, MAX_LENGTH), np.arange(MAX_LENGTH)[:, None]
    block = matching.search(into, "corpus", tables.levels, context)
    tokens, position = (
        table(into, "tokens", tables.tokens),
        into.op("Gather", table(into, "blocks", tables.blocks), block),
    )
    window = (lengths + 1).astype(np.int32), 1.0 * lengths, float(MAX_LENGTH)
    shared, longest = into.call(corpus.match_lengths, context, position, tokens, *window)

    least, most = np.array([*plan.orders.values()], float).T[:, :, None]
    length, member = into.call(corpus.members, shared, longest, least, most)
    stride = np.int32(MAX_LENGTH + 1)
    this_and_next = np.array([0, -stride], np.int32)
    summary_of = table(into, "summary_of", tables.summary_of)
    number = into.call(corpus.summary_numbers, block, length, member, summary_of, stride, this_and_next)
    summary = into.op("Gather", table(into, "summaries", tables.summaries), number)
    parts, own = (
        [plan.followers, plan.followers, 1, 1],
        np.eye(len(plan.orders)).repeat(plan.followers, axis=1),
    )
    token, weight, total = into.call(
        corpus.slots, into.op("Gather", tokens, position), member, summary, parts, own
    )
    return Source(list(plan.orders), token, weight, total, longest)


def by_neighbours(into: Splice, found: near.Neighbours) -> Source:
    pages, size = min(near.PAGES_READ, len(found.keys)), found.keys.shape[2]
    state = into.exposed["state"] = into.final_state()
    projection = (table(into, name, array) for name, array in found.projection._asdict().items())
    query = into.call(ngm.unit, into.call(neighbours.project, state, *projection), np.full(size, size**-0.5))
    page = into.call(
        neighbours.nearest_pages,
        query,
        table(into, "centres", np.ascontiguousarray(found.centres.T)),
        [pages],
    )
    stored = table(into, "keys", found.keys), table(into, "key_tokens", found.tokens)
    token, cosine = into.call(
        neighbours.nearest_keys, query, page, *stored, [0, 0, -1, size], [near.NEIGHBOURS]
    )
    sharpness = [[factor] for factor in near.SHARPNESS.values()]
    weight, total = into.call(neighbours.weights, cosine, sharpness, NEIGHBOURS_TOTAL)
    return Source(list(near.SHARPNESS), token, weight, total, into.op("Gather", cosine, [0], axis=3))
