"""What the corpus and the terms share: the recent text, a search tree, and boosts to the logits."""

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.memory import STRENGTH
from ngm_onnx.passes.splice import Splice
from ngm_onnx.subgraphs import corpus, text

AMONG_MARKS = 64
"""Where marks are skipped, the text is taken from at least so many of the newest tokens."""

_FP32, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32


def recent_text(into: Splice, size: int, is_text: np.ndarray | None) -> ir.Value:
    """[batch, position, size or more]. With `is_text` for each id, marks are skipped."""
    if (known := into.recent_text) is not None and known[0] >= size:
        return known[1]
    if is_text is None:
        found = into.call(text.recent, *into.recent_ids(size, _INT32))
    else:
        size = max(size, AMONG_MARKS)
        found = into.call(text.without_marks, *into.recent_ids(size, _INT32), text_table(into, is_text))
    into.recent_text = size, found
    return found


def text_table(into: Splice, is_text: np.ndarray) -> ir.Value:
    return into.exact_table("is_text", is_text.astype(np.float32))


def newest(into: Splice, recent: ir.Value, length: int) -> ir.Value:
    """A context: [batch, position, length, 1]."""
    return into.op("Gather", recent, np.arange(length, dtype=np.int32)[:, None], axis=2)


def search(into: Splice, name: str, levels: list[np.ndarray], context: ir.Value) -> ir.Value:
    """[batch, position]: the number of the leaf that the context belongs to."""
    node = into.value(np.int32(0))
    for depth, keys in enumerate(levels):
        halving, fanout = 2.0 ** np.arange(keys.shape[1])[::-1, None], np.int32(keys.shape[2] + 1)
        level = into.exact_table(f"{name}/level.{depth}", keys)
        node = into.call(corpus.descend, context, node, level, halving, fanout)
    return node


def strength(into: Splice, value: float, adjustable: bool) -> ir.Value:
    """One for the whole model."""
    graph = into.model.graph
    if STRENGTH not in graph.initializers:
        tensor = ir.tensor(np.array(value, np.float32), name=STRENGTH)
        graph.register_initializer(ir.val(STRENGTH, _FP32, [], const_value=tensor))
        if adjustable:
            graph.inputs.append(graph.initializers[STRENGTH])
    return graph.initializers[STRENGTH]


def boosted(into: Splice, logits: ir.Value, ids: ir.Value, boost: ir.Value) -> ir.Value:
    """`ids` and the fp32 `boost` are [batch, position, n]. An id that stands twice has one boost twice."""
    before = into.op("GatherElements", logits, ids, axis=2)
    raised = into.op("Add", before, into.cast(boost, _FP32, flow.dtype_of(logits)))
    return into.op("ScatterElements", logits, ids, raised, axis=2)
