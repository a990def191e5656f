"""A decoder's cache tensors: how inputs pair with outputs, what each holds, and what writes it."""

import re
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from ngm_onnx.decoder import branches, flow, quantised
from ngm_onnx.decoder.attention import ATTENTION_OPS, GroupedAttention
from ngm_onnx.errors import NgmError

_PREFIX = re.compile(r"^(past_key_values|present_key_values|past|present)")
_SCATTERS = ("ScatterElements", "ScatterND", "TensorScatter")
_AROUND_A_SCATTER = flow.COPIES | quantised.ROUNDING | {"Transpose"}


class Role(Enum):
    SELF = auto()
    """Keys or values of the decoder's own tokens, as [batch, heads, positions, size]."""
    RECURRENT = auto()
    """Any other state, such as a convolution's. It cannot be cut back to an earlier position."""


@dataclass(frozen=True)
class State:
    """One cache tensor. The first graph of a two-graph export has no `past`."""

    past: ir.Value | None
    present: ir.Value

    @property
    def declared(self) -> ir.Value:
        return self.past or self.present

    @property
    def layer(self) -> int:
        number = re.search(r"\d+", str(self.declared.name))
        return int(number[0]) if number else -1

    @property
    def role(self) -> Role:
        if (writer := self.writer()) is None or flow.rank_of(self.declared) != 4:
            return Role.RECURRENT
        if self.scatter is not None:
            return Role.SELF
        appends = quantised.operator(writer) == "Concat" and writer.attributes.get_int("axis") in (2, -2)
        holds_positions = appends or self.past is None or writer.op_type in ATTENTION_OPS
        return Role.SELF if holds_positions else Role.RECURRENT

    @property
    def scatter(self) -> ir.Node | None:
        """The node that writes each step into a cache of a fixed size, at positions that it is told."""
        node = flow.origin(self.present, _AROUND_A_SCATTER).producer()
        if node is None or node.op_type not in _SCATTERS:
            return None
        return node if flow.origin(flow.operand(node, 0), _AROUND_A_SCATTER) is self.past else None

    @property
    def can_share(self) -> bool:
        """Whether one fixed buffer can be both the past and the present."""
        attention = GroupedAttention.of(self.present.producer())
        return attention is not None and self.past in attention.node.inputs

    @property
    def window(self) -> int:
        """The size of a buffer that holds only a sliding window; 0 for one that holds every position."""
        attention = GroupedAttention.of(self.writer())
        return attention.evicts_beyond if attention else 0

    @property
    def row_shape(self) -> tuple[int, int]:
        """Heads and head size. GenAI's builder declares the size as a symbol, so the writer must tell."""
        heads, size = flow.static_dim(self.declared, 1), flow.static_dim(self.declared, 3)
        writer = self.writer()
        if writer is not None and (query_heads := writer.attributes.get_int("num_heads")):
            heads = heads or writer.attributes.get_int("kv_num_heads", query_heads)
            size = size or (flow.static_dim(writer.outputs[0], -1) or 0) // query_heads
        if not (heads and size):
            raise NgmError(f"the graph does not state the heads and head size of {self.declared.name}")
        return heads, size

    def writer(self, body: ir.Graph | None = None) -> ir.Node | None:
        """The node that extends it, or else forms it; by default in the first body."""
        assert self.present.graph is not None
        body = body or branches.bodies(self.present.graph)[0]
        return flow.origin(
            branches.output_in(body, self.present), flow.COPIES | quantised.ROUNDING
        ).producer()


def is_state(value: ir.Value) -> bool:
    is_length = value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    return _PREFIX.match(str(value.name)) is not None and not is_length


def is_cross(value: ir.Value) -> bool:
    """Keys or values of an encoder's output, which do not change from step to step."""
    return is_state(value) and re.search(r"\.encoder\.|_cross_", str(value.name)) is not None


def pair(pasts: list[ir.Value], presents: list[ir.Value]) -> list[State]:
    """By name where the names agree, and otherwise in order."""
    if not pasts:
        return [State(None, present) for present in presents]
    if len(pasts) != len(presents):
        raise NgmError(f"the graph has {len(pasts)} cache inputs but {len(presents)} cache outputs")
    by_suffix = {_PREFIX.sub("", str(present.name)): present for present in presents}
    return [
        State(past, by_suffix.get(_PREFIX.sub("", str(past.name)), in_order))
        for past, in_order in zip(pasts, presents, strict=True)
    ]
