"""What a graph shows of itself with no names to go by: that it is causal, or that it has our memory."""

import re

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import branches, flow, quantised
from ngm_onnx.decoder.attention import is_causal_attention
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import SEPARATOR

_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_IN_EVERY_REAL_LAYER = re.compile("MatMul|Gemm|Einsum|Conv|Norm|Sqrt|Softmax")
_LOOKUPS = ("Gather", "GatherBlockQuantized")


def is_causal(graph: ir.Graph) -> bool:
    """Whether some attention orders its positions: by an attribute, a triangle or a comparison of ranges."""
    counters = [node.outputs[0] for node in graph if node.op_type in ("Range", "CumSum")]
    constants = {value for node in graph for value in node.inputs if value and _is_counting(value)}
    ranges = flow.downstream(graph, [*counters, *constants])
    return any(
        is_causal_attention(node)
        or node.op_type == "Trilu"
        or (node.op_type in _COMPARISONS and ranges.issuperset(node.inputs))
        or any(map(_is_triangle, flow.data_inputs(node)))
        for node in graph
    )


def _is_counting(value: ir.Value) -> bool:
    """0, 1, 2, ..., as a graph of fixed shapes stores its positions."""
    tensor = ir.convenience.get_const_tensor(value) if value.producer() or value.is_initializer() else None
    if tensor is None or tensor.dtype != ir.DataType.INT64 or tensor.size < 4:
        return False
    return np.array_equal(tensor.numpy().ravel(), np.arange(tensor.size))


def _is_triangle(value: ir.Value) -> bool:
    """A stored mask: one value above the diagonal, and another on and below it."""
    shape = flow.shape_of(value)
    if shape is None or len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] == 1:
        return False
    if (tensor := ir.convenience.get_const_tensor(value)) is None:
        return False
    square = tensor.numpy().reshape(-1, *tensor.shape[-2:])[0]
    return square[0, 0] == square[-1, 0] and np.array_equal(square == square[0, 0], np.tri(len(square)))


def shows_memory(interface: Interface, body: ir.Graph) -> bool:
    """For a model whose names and metadata another tool has dropped."""
    return _has_history(interface, body) or _has_window(interface, body) or _has_corpus(body)


def _has_history(interface: Interface, body: ir.Graph) -> bool:
    """A last cache layer that no weights have touched."""
    if len(layers := interface.cache_layers()) < 2:
        return False
    key = branches.output_in(body, layers[-1][0].present)
    operators = flow.operators(flow.upstream(key))
    return not any(map(_IN_EVERY_REAL_LAYER.search, operators))


def _has_window(interface: Interface, body: ir.Graph) -> bool:
    """With no cache: the table that embeds the ids also embeds a window of earlier ones."""
    lookups = [node for node in body if node.op_type in _LOOKUPS]
    ids = {
        flow.operand(node, 0)
        for node in lookups
        if flow.origin(flow.operand(node, 1), flow.COPIES | flow.RESHAPES) is interface.tokens
    }
    tables = ids | {flow.origin(table, quantised.ROUNDING) for table in ids}
    sources = (flow.upstream(flow.operand(node, 1)) for node in lookups if node.inputs[0] in tables)
    return any(
        interface.tokens in made_of and flow.operators(made_of) >= {"CumSum", "GatherElements"}
        for made_of in sources
    )


def _has_corpus(body: ir.Graph) -> bool:
    """Logits that are scattered into, and a table that starts with separators."""
    if not any(node.op_type == "ScatterElements" for node in body):
        return False
    tables = (flow.origin(flow.operand(node, 0)) for node in body if node.op_type == "Gather")
    tensors = (table.const_value for table in tables if flow.rank_of(table) == 1)
    return any(
        tensor is not None and tensor.size > 2 and tensor.numpy()[1] == SEPARATOR for tensor in tensors
    )
