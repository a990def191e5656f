"""Fused attention operators, and all that we rely on in GroupQueryAttention, which writes its own cache."""

from dataclasses import dataclass

import onnx_ir as ir

from ngm_onnx.decoder import flow

_GROUPED = "GroupQueryAttention"
ATTENTION_OPS = frozenset({"Attention", _GROUPED, "MultiHeadAttention", "SparseAttention"})

_SEQLENS_K, _TOTAL_LENGTH, _POSITION_IDS, _ATTENTION_BIAS, _QUERY_SEQLENS = 5, 6, 9, 10, 16  # its inputs


@dataclass(frozen=True)
class GroupedAttention:
    """It appends to each row of the batch at that row's own length, in place if past and present are one."""

    node: ir.Node

    @classmethod
    def of(cls, node: ir.Node | None) -> "GroupedAttention | None":
        return cls(node) if node is not None and node.op_type == _GROUPED else None

    @property
    def last_position(self) -> ir.Value:
        """For each row of the batch, where its newest token goes."""
        return flow.operand(self.node, _SEQLENS_K)

    @property
    def has_bias(self) -> bool:
        """A bias tells it of padding, which then stays in the cache. With none, a row has no gaps."""
        return flow.optional_operand(self.node, _ATTENTION_BIAS) is not None

    @property
    def rotates_by_length(self) -> bool:
        """Whether it takes a token's rotary position from the cache's length, and from no input."""
        given = flow.optional_operand(self.node, _POSITION_IDS)
        return bool(self.node.attributes.get_int("do_rotary")) and given is None

    @property
    def takes_padded_chunks(self) -> bool:
        return flow.optional_operand(self.node, _QUERY_SEQLENS) is not None

    @property
    def evicts_beyond(self) -> int:
        """The size of a cache that holds only a sliding window; 0 for one that holds every position."""
        attribute = self.node.attributes.get_int
        return attribute("local_window_size", 0) if attribute("sliding_window_cache") else 0

    def writer(
        self, rows: list[ir.Value], pasts: list[ir.Value | None], heads: int, last: ir.Value
    ) -> ir.Node:
        """A node like this one that only appends keys and values, up to row `last`. Its output 0 is waste."""
        inputs = [rows[0], *rows, *pasts, last, self.node.inputs[_TOTAL_LENGTH]]
        # The scale keeps its softmax clear of denormal numbers. A window would fail in onnxruntime-web.
        attributes = {"num_heads": heads, "kv_num_heads": heads, "scale": 1e-7}
        return ir.node(_GROUPED, inputs, attributes, domain=self.node.domain, num_outputs=3)


def is_causal_attention(node: ir.Node) -> bool:
    return node.op_type == _GROUPED or any(map(node.attributes.get_int, ("is_causal", "unidirectional")))


def only_bounds_attention(size: ir.Value) -> bool:
    """Whether a size serves only as GroupQueryAttention's upper limit on the length."""
    return not size.is_graph_output() and all(
        slot == _TOTAL_LENGTH if node.op_type == _GROUPED else all(map(only_bounds_attention, node.outputs))
        for node, slot in size.uses()
    )
