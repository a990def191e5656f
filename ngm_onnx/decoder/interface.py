"""What a host sees of a decoder: its inputs, its logits and its cache."""

from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import onnx_ir as ir

from ngm_onnx.decoder import branches, cache, flow
from ngm_onnx.decoder.attention import GroupedAttention
from ngm_onnx.decoder.cache import Role, State
from ngm_onnx.decoder.memory import is_ours
from ngm_onnx.errors import NgmError

_USUAL_INPUTS = frozenset({"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"})
_ADDS = flow.COPIES | {"Add"}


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
        if any(node.op_type == "PagedAttention" for node in branches.nodes(graph)):
            raise NgmError("the model uses paged attention, whose packed batches can't carry a history")
        if any(name.startswith(("encoder_", "decoder_")) for name in inputs):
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
        pasts = [inputs.pop(name) for name in list(inputs) if cache.is_state(inputs[name])]
        presents = list(filter(cache.is_state, graph.outputs))
        return cls(graph, inputs, logits, cache.pair(pasts, presents))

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
        return flow.static_dim(self.logits, 1) == 1

    @property
    def gives_last_logits(self) -> bool:
        """Whether logits come for the last position alone, or for as many as an input says."""
        return self.gives_one_position or any("logits_to_keep" in name for name in self.inputs)

    def may_hide_state(self, name: str) -> bool:
        """Whether an unknown input could be a mask or a cache. Flags, lengths and added features can't."""
        value = self.inputs[name]
        if name in _USUAL_INPUTS or not value.uses() or flow.rank_of(value) in (0, 1):
            return False
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        is_only_added = {node.op_type for node in value.consumers()} <= _ADDS
        return not (is_float and flow.rank_of(value) == 3 and is_only_added)

    @property
    def closes_gaps(self) -> bool:
        """Whether attention goes by each row's length, so that padding may stand only on a prompt's right."""
        own = (node for node in branches.nodes(self.graph) if not is_ours(node))
        attentions = filter(None, map(GroupedAttention.of, own))
        return any(self.mask is None or not attention.has_bias for attention in attentions)

    def cache_layers(self) -> list[list[State]]:
        """The key and value tensors of each attention layer."""
        own, layer = [state for state in self.states if state.role is Role.SELF], attrgetter("layer")
        return [list(group) for _, group in groupby(sorted(own, key=layer), layer)]
