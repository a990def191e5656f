"""The residual stream: the chain of additions from the embedding to the final norm, cut into layers.

A *join* is an addition, plain or fused into a skip norm, that every path from the embedding to the
logits goes through. The nodes between two joins are a *block*. A block that mixes positions, by
attention, convolution or recurrence, starts a layer, and the layer ends at the join before the next one.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.attention import ATTENTION_OPS
from ngm_onnx.decoder.embedding import Embedding
from ngm_onnx.errors import NgmError

_BIAS_INPUT_OF_SKIP_NORM = {"SkipLayerNormalization": 4, "SkipSimplifiedLayerNormalization": 3}
_SUM_OUTPUT_OF_SKIP_NORM = 3
_PRODUCTS = frozenset(
    {"MatMul", "FusedMatMul", "Einsum", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
)
PROJECTIONS = _PRODUCTS | {"Gemm", "MatMulNBits"}
_KEEP_THE_STREAM = flow.COPIES | flow.RESHAPES | {"Clip"}

_ATTENTION, _RECURRENCE, _FEED_FORWARD, _SEVERAL = "ARf?"
_IN_SEQUENCE = re.compile(f"([{_ATTENTION}{_RECURRENCE}]{_FEED_FORWARD})+")
_IN_PARALLEL = re.compile(f"[{_ATTENTION}{_RECURRENCE}]+")  # each block has its feed-forward inside


@dataclass(frozen=True)
class LayerOutput:
    """The stream after a layer is the sum of `parts`: one value, or the inputs of a skip norm."""

    parts: tuple[ir.Value, ...]
    dtype: ir.DataType
    skip_norm: ir.Node | None


@dataclass(frozen=True)
class _Block:
    nodes: list[ir.Node]
    join: ir.Node


def find_layers(
    body: list[ir.Node], embedding: Embedding, logits: ir.Value, pasts: set[ir.Value]
) -> list[LayerOutput]:
    """The output of each decoder layer, or a refusal that says what was seen."""
    live = flow.downstream(body, embedding.outputs)
    if logits not in live:
        raise NgmError("the logits do not depend on the embedding")
    needed = flow.upstream(logits, live)
    blocks = list(_blocks([node for node in body if not needed.isdisjoint(node.outputs)], live))
    remembered = flow.downstream([node for node in body if live.isdisjoint(node.outputs)], pasts)
    kinds = "".join(_kind(block.nodes, live, remembered) for block in blocks)
    if _ATTENTION not in kinds or not (_IN_SEQUENCE.fullmatch(kinds) or _IN_PARALLEL.fullmatch(kinds)):
        raise NgmError(
            "cannot divide the residual stream into layers for certain: its blocks are "
            f"{kinds or 'none'} (A attention, R recurrence or convolution, f feed-forward, ? several)"
        )
    residuals = [_first_residual(blocks[0], live)]
    residuals += [_residual(block.join, before.join, live) for before, block in pairwise(blocks)]
    per_layer = 2 if _FEED_FORWARD in kinds else 1
    layer_ends = range(per_layer - 1, len(blocks), per_layer)
    return [_output(blocks[end].join, residuals[end]) for end in layer_ends]


def _blocks(nodes: list[ir.Node], live: set[ir.Value]) -> Iterator[_Block]:
    last_read = {value: i for i, node in enumerate(nodes) for value in flow.data_inputs(node)}
    made = {value for node in nodes for value in node.outputs}
    # How far the edges that start before the current node reach. If none passes it, every path meets it.
    reach = max((i for value, i in last_read.items() if value in live and value not in made), default=0)
    start = 0
    for i, node in enumerate(nodes):
        adds = node.op_type == "Add" or node.op_type in _BIAS_INPUT_OF_SKIP_NORM
        if reach <= i and adds and live.issuperset(node.inputs[:2]):
            yield _Block(nodes[start:i], node)
            start = i + 1
        reach = max(reach, *(last_read.get(value, 0) for value in node.outputs))


def _kind(nodes: list[ir.Node], live: set[ir.Value], remembered: set[ir.Value]) -> str:
    """`live` values come from the embedding, and `remembered` ones from the cache alone."""
    if attentions := _count_attentions(nodes, live):
        return _ATTENTION if attentions == 1 else _SEVERAL
    recurs = any(
        node.op_type == "Conv" or not remembered.isdisjoint(flow.data_inputs(node)) for node in nodes
    )
    return _RECURRENCE if recurs else _FEED_FORWARD


def _count_attentions(nodes: list[ir.Node], live: set[ir.Value]) -> int:
    """Fused attentions, and softmaxes of a product of two activations. A router's has weights instead."""
    products = [node for node in nodes if node.op_type in _PRODUCTS and live.issuperset(node.inputs[:2])]
    scores = flow.downstream(nodes, [node.outputs[0] for node in products])
    return sum(
        node.op_type in ATTENTION_OPS or (node.op_type == "Softmax" and node.inputs[0] in scores)
        for node in nodes
    )


def _addends(join: ir.Node, live: set[ir.Value]) -> Iterator[ir.Value]:
    """A join's inputs, and theirs where one is a sum itself, as in (stream + attention) + feed-forward."""
    inputs = [flow.operand(join, 0), flow.operand(join, 1)]
    yield from inputs
    for producer in filter(None, (value.producer() for value in inputs)):
        if producer.op_type == "Add" and live.issuperset(producer.inputs):
            yield from flow.data_inputs(producer)


def _first_residual(block: _Block, live: set[ir.Value]) -> ir.Value:
    """The input of the first join that is the embedding: scaled, normed or with positions, but no more."""
    for value in _addends(block.join, live):
        before = flow.operators(flow.upstream(value, live))
        if before.isdisjoint(PROJECTIONS | ATTENTION_OPS | {"Transpose"}):
            return value
    raise NgmError(
        "the embedding is projected or transposed before it enters the residual stream; "
        "an embedding narrower than the stream cannot be added to it"
    )


def _residual(join: ir.Node, previous: ir.Node, live: set[ir.Value]) -> ir.Value:
    """The input of a join that carries the sum which the join before it formed."""
    fused = previous.op_type in _BIAS_INPUT_OF_SKIP_NORM
    sums = previous.outputs[_SUM_OUTPUT_OF_SKIP_NORM:] if fused else previous.outputs
    for value in _addends(join, live):
        if _stream_source(value, live) in sums:
            return value
    raise NgmError(
        f"the residual stream is normalised or rescaled between {previous.op_type} {previous.name!r} and "
        "the next addition, as in a post-norm model, so a layer's output cannot be placed for certain"
    )


def _stream_source(value: ir.Value, live: set[ir.Value]) -> ir.Value:
    """Walk back over casts, reshapes and clips, and over an input that is added between two layers."""
    value = flow.origin(value, _KEEP_THE_STREAM)
    producer = value.producer()
    if producer is not None and producer.op_type == "Add":
        ours, other = sorted(flow.data_inputs(producer), key=lambda v: v not in live)
        if other not in live and any(v.is_graph_input() for v in flow.upstream(other)):
            return _stream_source(ours, live)
    return value


def _output(join: ir.Node, residual: ir.Value) -> LayerOutput:
    dtype = join.outputs[0].dtype or flow.dtype_of(residual)
    if join.op_type in _BIAS_INPUT_OF_SKIP_NORM:
        bias = flow.optional_operand(join, _BIAS_INPUT_OF_SKIP_NORM[join.op_type])
        return LayerOutput(tuple(filter(None, (*join.inputs[:2], bias))), dtype, join)
    readers = join.outputs[0].consumers()
    # An fp16 sum may be infinite until it is clipped.
    clipped = len(readers) == 1 and readers[0].op_type == "Clip"
    return LayerOutput(((readers[0] if clipped else join).outputs[0],), dtype, None)
