"""What a host sees of a decoder: its inputs, its logits and its cache."""

import re
from dataclasses import dataclass
from itertools import groupby

import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.errors import NgmError

ATTENTION_OPS = frozenset({"Attention", "GroupQueryAttention", "MultiHeadAttention", "SparseAttention"})

SEQLENS_K, TOTAL_LENGTH, _ATTENTION_BIAS, QUERY_SEQLENS = 5, 6, 10, 16  # inputs of GroupQueryAttention
_USUAL_INPUTS = frozenset({"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"})
_ADDS = flow.COPIES | {"Add"}
_STATE_PREFIX = re.compile(r"^(past_key_values|present_key_values|past|present)")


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


@dataclass(frozen=True)
class Interface:
    """The inputs and outputs, told apart by the names that hosts rely on."""

    graph: ir.Graph
    inputs: dict[str, ir.Value]
    """All but the cache."""
    logits: ir.Value
    states: list[State]

    @classmethod
    def of(cls, graph: ir.Graph) -> "Interface":
        inputs = {str(value.name): value for value in graph.inputs if not value.is_initializer()}
        if any(node.op_type == "PagedAttention" for node in graph):
            raise NgmError("the model uses paged attention, whose packed batches can't carry a history")
        if any(name.startswith("encoder_") or name.startswith("decoder_") for name in inputs):
            raise NgmError("this is part of an encoder-decoder model; only decoder-only models are supported")
        if not {"input_ids", "inputs_embeds"} & inputs.keys():
            raise NgmError(f"not a language model: no input_ids or inputs_embeds among {list(inputs)[:6]}")
        logits = next((value for value in graph.outputs if value.name == "logits"), None)
        if logits is None or flow.rank_of(logits) not in (None, 3):
            names = [value.name for value in graph.outputs[:4]]
            raise NgmError(f"not a decoder (an encoder?): no output is logits for each token; saw {names}")
        for name, rank in (("input_ids", 2), ("attention_mask", 2), ("inputs_embeds", 3)):
            if name in inputs and flow.rank_of(inputs[name]) not in (None, rank):
                raise NgmError(f"{name} has shape {inputs[name].shape}; it must have {rank} dimensions")
        pasts = [inputs.pop(name) for name in list(inputs) if _is_state(name, inputs[name])]
        presents = [value for value in graph.outputs if _is_state(str(value.name), value)]
        return cls(graph, inputs, logits, _pair(pasts, presents))

    @property
    def tokens(self) -> ir.Value:
        return self.inputs.get("inputs_embeds") or self.inputs["input_ids"]

    @property
    def takes_embeddings(self) -> bool:
        return "inputs_embeds" in self.inputs

    @property
    def mask(self) -> ir.Value | None:
        return self.inputs.get("attention_mask")

    @property
    def is_cached(self) -> bool:
        return any(state.past for state in self.states)

    @property
    def gives_last_logits(self) -> bool:
        """Whether logits come for the last position alone, or for as many as an input says."""
        return flow.static_dim(self.logits, 1) == 1 or any("logits_to_keep" in name for name in self.inputs)

    def may_hide_state(self, name: str) -> bool:
        """Whether an unknown input could be a mask or a cache. Flags, lengths and added features can't."""
        value = self.inputs[name]
        if name in _USUAL_INPUTS or not value.uses() or flow.rank_of(value) in (0, 1):
            return False
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        return not (is_float and flow.rank_of(value) == 3 and {n.op_type for n in value.consumers()} <= _ADDS)

    def bodies(self) -> list[ir.Graph]:
        """The graphs that hold a whole decoder: this one, or both branches of a merged export."""
        switch = self.logits.producer()
        if switch is None or switch.op_type != "If":
            return [self.graph]
        return [switch.attributes[name].as_graph() for name in ("then_branch", "else_branch")]

    def output_in(self, body: ir.Graph, output: ir.Value) -> ir.Value:
        """The value of one of the bodies that becomes `output`."""
        return output if body is self.graph else body.outputs[output.index() or 0]

    def writer(self, state: State, body: ir.Graph | None = None) -> ir.Node | None:
        """The node that extends a cache tensor, or else forms it."""
        return flow.origin(self.output_in(body or self.bodies()[0], state.present)).producer()

    def holds_positions(self, state: State) -> bool:
        """Whether this is a [batch, heads, positions, size] tensor that gains a row for each token."""
        writer = self.writer(state)
        if writer is None or flow.rank_of(state.declared) != 4:
            return False
        if state.past is None or writer.op_type in ATTENTION_OPS:
            return True
        return writer.op_type == "Concat" and writer.attributes.get_int("axis") in (2, -2)

    def can_share(self, state: State) -> bool:
        """Whether one fixed buffer can be both the past and the present."""
        writer = self.writer(state)
        direct = writer is not None and writer is state.present.producer() and state.past in writer.inputs
        return direct and writer is not None and writer.op_type == "GroupQueryAttention"

    def window_of(self, state: State) -> int:
        """The size of a buffer that holds only a sliding window; 0 for one that holds every position."""
        writer = self.writer(state)
        if writer is None or not writer.attributes.get_int("sliding_window_cache"):
            return 0
        return writer.attributes.get_int("local_window_size", 0)

    def packs_rows(self, node: ir.Node) -> bool:
        """GroupQueryAttention keeps each row's tokens packed, unless a bias tells it of padding."""
        biased = self.mask is not None and flow.optional_operand(node, _ATTENTION_BIAS) is not None
        return node.op_type == "GroupQueryAttention" and not biased

    def cache_layers(self) -> list[list[State]]:
        """The key and value tensors of each attention layer."""
        states = sorted(filter(self.holds_positions, self.states), key=lambda state: state.layer)
        return [list(group) for _, group in groupby(states, lambda state: state.layer)]

    def row_shape(self, state: State) -> tuple[int, int]:
        """Heads and head size of a cache tensor. GenAI's builder declares the size as a symbol."""
        heads, size = flow.static_dim(state.declared, 1), flow.static_dim(state.declared, 3)
        writer = self.writer(state)
        if writer is not None and (query_heads := writer.attributes.get_int("num_heads")):
            heads = heads or writer.attributes.get_int("kv_num_heads", query_heads)
            size = size or (flow.static_dim(writer.outputs[0], -1) or 0) // query_heads
        if not (heads and size):
            raise NgmError(f"the graph does not state the heads and head size of {state.declared.name}")
        return heads, size


def _is_state(name: str, value: ir.Value) -> bool:
    is_length = value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    return _STATE_PREFIX.match(name) is not None and not is_length


def _pair(pasts: list[ir.Value], presents: list[ir.Value]) -> list[State]:
    if not pasts:
        return [State(None, present) for present in presents]
    if len(pasts) != len(presents):
        raise NgmError(f"the graph has {len(pasts)} cache inputs but {len(presents)} cache outputs")
    by_suffix = {_STATE_PREFIX.sub("", str(present.name)): present for present in presents}
    return [
        State(past, by_suffix.get(_STATE_PREFIX.sub("", str(past.name)), in_order))
        for past, in_order in zip(pasts, presents, strict=True)
    ]
