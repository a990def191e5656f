"""The residual stream: the chain of additions from the embedding to the final norm, cut into layers.

A *join* is an addition, plain or fused into a skip norm, of the stream and something made from it. What a
join needs, and the join before it does not, is its *block*. A block that mixes the decoder's positions, by
attention, convolution or recurrence, starts a layer, and the layer ends at the join before the next one.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ngm_onnx.decoder import flow, quantised
from ngm_onnx.decoder.attention import ATTENTION_OPS
from ngm_onnx.decoder.embedding import Embedding
from ngm_onnx.errors import NoPlaceForNgm

_BIAS_INPUT_OF_SKIP_NORM = {"SkipLayerNormalization": 4, "SkipSimplifiedLayerNormalization": 3}
_SUM_OUTPUT_OF_SKIP_NORM = 3
_PRODUCTS = frozenset(
    {"MatMul", "FusedMatMul", "Einsum", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
)
_PROJECTIONS = _PRODUCTS | {"Gemm", "QGemm", "QLinearMatMul", "MatMulNBits"}
_KEEP_THE_STREAM = flow.COPIES | flow.RESHAPES | quantised.ROUNDING | {"Clip"}

_ATTENTION, _RECURRENCE, _CROSS, _FEED_FORWARD, _SEVERAL = "ARXf?"
_MIXING = f"[{_ATTENTION}{_RECURRENCE}]"
_IN_SEQUENCE = re.compile(f"({_MIXING}{_CROSS}?{_FEED_FORWARD}+)+")
_IN_PARALLEL = re.compile(f"{_MIXING}+")  # each block has its feed-forward inside


@dataclass(frozen=True)
class LayerOutput:
    """The stream after a layer is the sum of `parts`: one value, or the inputs of a skip norm."""

    parts: tuple[ir.Value, ...]
    dtype: ir.DataType
    skip_norm: ir.Node | None


class _Join(NamedTuple):
    node: ir.Node
    residual: ir.Value
    """The addend that carries the stream."""


def find_layers(
    body: list[ir.Node], embedding: Embedding, logits: ir.Value, pasts: set[ir.Value], encoded: set[ir.Value]
) -> list[LayerOutput]:
    """The output of each decoder layer, or a refusal that says what was seen.

    `encoded` are the inputs that come from an encoder. A layer that ends in a QOperator is spelled out.
    """
    live = flow.downstream(body, embedding.outputs)
    if logits not in live:
        raise NoPlaceForNgm("the logits do not depend on the embedding")
    needed = flow.upstream(logits, live)
    stream = _Stream([node for node in body if not needed.isdisjoint(node.outputs)], live)
    joins, others = stream.joins(), [node for node in body if live.isdisjoint(node.outputs)]
    remembered, heard = flow.downstream(others, pasts), flow.downstream(others, encoded)
    kinds = "".join(_kind(block, live, remembered, heard) for block in stream.blocks(joins))
    if _ATTENTION not in kinds or not (_IN_SEQUENCE.fullmatch(kinds) or _IN_PARALLEL.fullmatch(kinds)):
        raise NoPlaceForNgm(
            f"the residual stream cannot be divided into layers for certain: its blocks are "
            f"{kinds or 'none'} (A attention, X cross-attention, R recurrence or convolution, "
            "f feed-forward, ? several)"
        )
    return [stream.output(joins[layer.end() - 1]) for layer in re.finditer(f"{_MIXING}[^AR]*", kinds)]


class _Stream:
    """`nodes` lie between the embedding and the logits, in order. `live` values come from the embedding."""

    def __init__(self, nodes: list[ir.Node], live: set[ir.Value]) -> None:
        self._nodes, self._live = nodes, live
        self._place = {value: at for at, node in enumerate(nodes) for value in node.outputs}

    def joins(self) -> list[_Join]:
        """They are followed back from the last. Other values, such as shared keys, may pass them by."""
        found, node = [], self._last_join()
        while node is not None and (residual := self._residual(node)) is not None:
            found.append(_Join(node, residual))
            node = self._maker_of_sum(self._source(residual))
        if found:
            self._check_start(found[-1])
        return found[::-1]

    def blocks(self, joins: list[_Join]) -> Iterator[list[ir.Node]]:
        left = set(self._place)
        for join in joins:
            values = flow.upstream(join.node.outputs[0], left) | set(join.node.outputs)
            left -= values
            yield [self._nodes[at] for at in sorted({self._place[value] for value in values})]

    def output(self, join: _Join) -> LayerOutput:
        """It takes in a clip that follows, before which an fp16 sum may be infinite, and a scale."""
        last, value = join.node, _sum_of(join.node)
        while value is not None and len(readers := value.consumers()) == 1:
            if readers[0].op_type == "Clip" or self._scaled(readers[0]) is not None:
                last = readers[0]
            elif readers[0].op_type not in flow.COPIES | quantised.ROUNDING:
                break
            value = readers[0].outputs[0]
        if last.op_type in _BIAS_INPUT_OF_SKIP_NORM:
            bias = flow.optional_operand(last, _BIAS_INPUT_OF_SKIP_NORM[last.op_type])
            dtype = last.outputs[0].dtype or flow.dtype_of(join.residual)
            return LayerOutput(tuple(filter(None, (*last.inputs[:2], bias))), dtype, last)
        value = quantised.before_rounding(last)
        return LayerOutput((value,), value.dtype or flow.dtype_of(join.residual), None)

    def _last_join(self) -> ir.Node | None:
        """The last addition that every path from the embedding to the logits goes through."""
        earliest = len(self._nodes)  # of what the nodes after the present one read
        for at, node in reversed(list(enumerate(self._nodes))):
            if earliest >= at and self._adds(node):
                return node
            read = (self._place.get(value, -1) for value in flow.data_inputs(node) if value in self._live)
            earliest = min(earliest, *read)
        return None

    def _adds(self, node: ir.Node) -> bool:
        is_addition = quantised.operator(node) == "Add" or node.op_type in _BIAS_INPUT_OF_SKIP_NORM
        return is_addition and self._live.issuperset(quantised.operands(node))

    def _maker_of_sum(self, value: ir.Value) -> ir.Node | None:
        node = value.producer()
        return node if node is not None and self._adds(node) and value is _sum_of(node) else None

    def _residual(self, join: ir.Node) -> ir.Value | None:
        """The addend that the other is made from. It may lie inside one: (stream + attention) + other."""
        first, second = quantised.operands(join)
        pairs = [(first, second), (second, first)]
        for addend, other in list(pairs):
            if inner := self._maker_of_sum(self._source(addend)):
                pairs += [(part, other) for part in quantised.operands(inner)]
        return next((addend for addend, other in pairs if self._feeds(self._source(addend), other)), None)

    def _feeds(self, source: ir.Value, value: ir.Value) -> bool:
        """Whether `value` is made from `source`, or from another output of the same node."""
        start = self._place.get(source, -1)
        between = flow.behind([value], stop=lambda earlier: self._place.get(earlier, -1) <= start)
        return not between.isdisjoint(node.outputs if (node := source.producer()) else [source])

    def _source(self, value: ir.Value) -> ir.Value:
        """Walk back over casts, reshapes, clips, rounding, scales, and an input added between two layers."""
        while True:
            value = flow.origin(value, _KEEP_THE_STREAM)
            node = value.producer()
            before = None if node is None else self._scaled(node) or self._added_to(node)
            if before is None or value not in self._place:
                return value
            value = before

    def _scaled(self, node: ir.Node) -> ir.Value | None:
        return self._only_live_operand(node) if quantised.operator(node) in ("Mul", "Div") else None

    def _added_to(self, node: ir.Node) -> ir.Value | None:
        if quantised.operator(node) != "Add" or (ours := self._only_live_operand(node)) is None:
            return None
        (other,) = set(quantised.operands(node)) - {ours}
        return ours if any(value.is_graph_input() for value in flow.upstream(other)) else None

    def _only_live_operand(self, node: ir.Node) -> ir.Value | None:
        ours = [value for value in quantised.operands(node) if value in self._live]
        return ours[0] if len(ours) == 1 else None

    def _check_start(self, first: _Join) -> None:
        """The stream must start as the embedding: scaled, normed or with positions, but no more."""
        before = flow.upstream(first.residual, self._live)
        if _count_attentions(
            [node for node in self._nodes if not before.isdisjoint(node.outputs)], self._live
        ):
            raise NoPlaceForNgm(
                f"the residual stream is normalised before {first.node.op_type} {first.node.name!r} adds to "
                "it, as in a post-norm model"
            )
        if not flow.operators(before).isdisjoint(_PROJECTIONS | {"Transpose"}):
            raise NoPlaceForNgm(
                "the embedding is projected or transposed before it enters the residual stream; "
                "an embedding narrower than the stream cannot be added to it"
            )


def _sum_of(join: ir.Node) -> ir.Value | None:
    """A skip norm need not output its sum."""
    index = _SUM_OUTPUT_OF_SKIP_NORM if join.op_type in _BIAS_INPUT_OF_SKIP_NORM else 0
    return join.outputs[index] if index < len(join.outputs) else None


def _kind(nodes: list[ir.Node], live: set[ir.Value], remembered: set[ir.Value], heard: set[ir.Value]) -> str:
    """`remembered` values come from the cache alone, and `heard` ones from the encoder alone."""
    read = {value for node in nodes for value in flow.data_inputs(node)}
    if not heard.isdisjoint(read):
        return _CROSS
    if attentions := _count_attentions(nodes, live):
        return _ATTENTION if attentions == 1 else _SEVERAL
    recurs = any(quantised.operator(node) == "Conv" for node in nodes) or not remembered.isdisjoint(read)
    return _RECURRENCE if recurs else _FEED_FORWARD


def _count_attentions(nodes: list[ir.Node], live: set[ir.Value]) -> int:
    """Fused attentions, and softmaxes of a product of two activations. A router's has weights instead."""
    products = [
        node.outputs[0]
        for node in nodes
        if quantised.operator(node) in _PRODUCTS and live.issuperset(quantised.operands(node))
    ]
    scores = flow.downstream(nodes, products)
    return sum(
        node.op_type in ATTENTION_OPS or (quantised.operator(node) == "Softmax" and node.inputs[0] in scores)
        for node in nodes
    )
