"""What a host sees of a decoder: its inputs, its logits and its cache."""

from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import onnx_ir as ir

from ngm_onnx.decoder import branches, cache, flow
from ngm_onnx.decoder.attention import GroupedAttention
from ngm_onnx.decoder.cache import Role, State
from ngm_onnx.decoder.hosting import check_graph
from ngm_onnx.decoder.memory import is_ours
from ngm_onnx.errors import NgmError

_USUAL_INPUTS = frozenset({"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"})
_WRITE_POSITIONS = ("cache_position", "write_indices", "position_ids")
_FROM_THE_ENCODER = ("encoder_hidden_states", "encoder_attention_mask")
_TAKE_FEATURES = frozenset({"Add", "Gemm", "MatMul", "Mul"})


@dataclass(frozen=True)
class Interface:
    """The inputs and outputs, told apart by the names that hosts rely on."""

    graph: ir.Graph
    inputs: dict[str, ir.Value]
    """All but the cache, and what comes from an encoder."""
    logits: ir.Value
    states: list[State]
    encoded: list[ir.Value]
    """The inputs that come from an encoder, as its output or as the cache of that."""

    @classmethod
    def of(cls, graph: ir.Graph) -> "Interface":
        inputs = flow.required_inputs(graph)
        if any(node.op_type == "PagedAttention" for node in branches.nodes(graph)):
            raise NgmError("the model uses paged attention, whose packed batches can't carry a history")
        check_graph(graph)
        if "decoder_input_ids" in inputs:
            raise NgmError(
                "this graph holds both an encoder and a decoder; export them as graphs of their own"
            )
        if not {"input_ids", "inputs_embeds"} & inputs.keys():
            raise NgmError(f"not a language model: no input_ids or inputs_embeds among {list(inputs)[:6]}")
        logits = next((value for value in graph.outputs if value.name == "logits"), None)
        if logits is None or flow.rank_of(logits) not in (None, 3):
            names = [value.name for value in graph.outputs[:4]]
            raise NgmError(f"not a decoder (an encoder?): no output is logits for each token; saw {names}")
        for name, rank in (("input_ids", 2), ("attention_mask", 2), ("inputs_embeds", 3)):
            if name in inputs and flow.rank_of(inputs[name]) not in (None, rank):
                raise NgmError(f"{name} has shape {inputs[name].shape}; it must have {rank} dimensions")
        from_encoder = [name for name in inputs if name in _FROM_THE_ENCODER or cache.is_cross(inputs[name])]
        encoded = [inputs.pop(name) for name in from_encoder]
        pasts = [inputs.pop(name) for name in list(inputs) if cache.is_state(inputs[name])]
        presents = [value for value in graph.outputs if cache.is_state(value) and not cache.is_cross(value)]
        return cls(graph, inputs, logits, cache.pair(pasts, presents), encoded)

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
    def gives_one_position(self) -> bool:
        """However many tokens it is given. An encoder-decoder that says so is only ever given one."""
        takes_one = self.encoded or flow.static_dim(self.tokens, 1) == 1
        return flow.static_dim(self.logits, 1) == 1 and not takes_one

    @property
    def gives_last_logits(self) -> bool:
        """Whether logits come for the last position alone, or for as many as an input says."""
        return self.gives_one_position or any("logits_to_keep" in name for name in self.inputs)

    def may_hide_state(self, name: str) -> bool:
        """Whether an unknown input could be a mask or a cache.

        Flags and lengths cannot, nor floats that are only added or multiplied in, as an adapter's weights
        or an image's features are, unless they go into a softmax or come out again.
        """
        value = self.inputs[name]
        if name in _USUAL_INPUTS or not value.uses() or flow.rank_of(value) in (0, 1):
            return False
        known = {self.logits, *(state.present for state in self.states)}
        twins = (
            output for output in self.graph.outputs if output not in known and output.shape == value.shape
        )
        if value.dtype is None or not value.dtype.is_floating_point() or any(twins):
            return True
        nodes = branches.nodes(self.graph)
        live = flow.downstream(nodes, [self.tokens])
        own = flow.downstream((node for node in nodes if live.isdisjoint(node.outputs)), [value])
        meetings = {node for part in own for node in part.consumers() if not live.isdisjoint(node.outputs)}
        return not all(node.op_type in _TAKE_FEATURES and not _scores(node.outputs[0]) for node in meetings)

    @property
    def closes_gaps(self) -> bool:
        """Whether attention goes by each row's length, so that padding may stand only on a prompt's right."""
        own = (node for node in branches.nodes(self.graph) if not is_ours(node))
        attentions = filter(None, map(GroupedAttention.of, own))
        return any(self.mask is None or not attention.has_bias for attention in attentions)

    def write_position(self, scatter: ir.Node) -> ir.Value:
        """The input whose first entry, or that of each row, says where a step's tokens go."""
        index = flow.optional_operand(scatter, 2 if scatter.op_type == "TensorScatter" else 1)
        told = set() if index is None else flow.upstream(index)
        for name in _WRITE_POSITIONS:
            if self.inputs.get(name) in told:
                return self.inputs[name]
        raise NgmError(
            f"the cache is written at positions that come from none of {', '.join(_WRITE_POSITIONS)}"
        )

    def cache_layers(self) -> list[list[State]]:
        """The key and value tensors of each attention layer."""
        own, layer = [state for state in self.states if state.role is Role.SELF], attrgetter("layer")
        return [list(group) for _, group in groupby(sorted(own, key=layer), layer)]


def _scores(value: ir.Value) -> bool:
    """Whether it goes into a softmax, with no product of matrices between."""
    on_the_way = flow.COPIES | flow.RESHAPES | {"Add", "Clip", "Max", "Where"}
    return any(
        node.op_type == "Softmax" or (node.op_type in on_the_way and _scores(node.outputs[0]))
        for node in value.consumers()
    )
