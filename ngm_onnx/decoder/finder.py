"""Put the findings together, and check them against each other and against the configs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ngm_onnx.decoder import branches, flow
from ngm_onnx.decoder.attention import is_causal_attention
from ngm_onnx.decoder.embedding import Embedding, find_embedding
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import has_memory
from ngm_onnx.decoder.stream import PROJECTIONS, LayerOutput, find_layers
from ngm_onnx.errors import NgmError, refusing

_HAS_MEMORY = "the model already has an n-gram memory; start from the original"
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, ir.passes.PassError, ir.serde.SerdeError)
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")


class Body:
    """One whole decoder. Its embedding and its layers are looked for only when they are asked for."""

    def __init__(self, interface: Interface, graph: ir.Graph, stated_layers: Mapping[str, int]) -> None:
        self.graph, self._interface, self._stated_layers = graph, interface, stated_layers
        # As they are before any pass, which would change what the search sees.
        self._nodes, self._logits = list(graph), branches.output_in(graph, interface.logits)

    @cached_property
    def embedding(self) -> Embedding:
        with well_formed():
            embedding = find_embedding(self._interface, self._nodes)
        reads_table = (node for node in self._nodes if embedding.table and embedding.table in node.inputs)
        if sum(node.op_type.startswith("Gather") for node in reads_table) > 1:
            raise NgmError(_HAS_MEMORY)
        return embedding

    @cached_property
    def layers(self) -> list[LayerOutput]:
        states = self._interface.states
        with well_formed():
            pasts = {state.past for state in states if state.past}
            layers = find_layers(self._nodes, self.embedding, self._logits, pasts)
        if any(state.layer >= len(layers) for state in states):
            raise NgmError(f"the cache is numbered beyond the {len(layers)} layers that the graph shows")
        for source, count in self._stated_layers.items():
            if count != len(layers):
                raise NgmError(f"the graph shows {len(layers)} layers, but {source} says {count}")
        return layers


@dataclass(frozen=True)
class Decoder:
    """The places in a model where a memory can be spliced in."""

    model: ir.Model
    interface: Interface
    bodies: list[Body]
    num_layers: int

    @property
    def hidden_size(self) -> int:
        return self.bodies[0].embedding.width


def find_decoder(model: ir.Model, stated_layers: Mapping[str, int] | None = None) -> Decoder:
    """Follow the dataflow of a model that has no memory yet. Local functions are inlined in place."""
    with well_formed():
        if model.functions:
            InlinePass()(model)
        model.graph.sort()
        interface = Interface.of(model.graph)
        graphs = branches.bodies(model.graph)
        if has_memory(model) or any(_shows_memory(interface, graph) for graph in graphs):
            raise NgmError(_HAS_MEMORY)
        if name := next(filter(interface.may_hide_state, interface.inputs), None):
            raise NgmError(
                f"the input {name!r} may be a cache or a mask, which the memory must follow; they are known "
                "by the names past_key_values.N.key, past_key_values.N.value and attention_mask"
            )
        if not interface.states and not all(map(_is_causal, graphs)):
            raise NgmError("not a decoder: no cache and no causal mask, so this looks like an encoder")
    stated = dict(stated_layers or {})
    bodies = [Body(interface, graph, stated) for graph in graphs]
    cached = [max(state.layer for state in interface.states) + 1] if interface.states else []
    if not stated or len({*stated.values(), *cached}) > 1:  # the stream must settle it
        stated["its other branch"] = len(bodies[0].layers)
    return Decoder(model, interface, bodies, num_layers=next(iter(stated.values())))


def well_formed() -> AbstractContextManager[None]:
    """A damaged file can still parse, into nodes that lack inputs, types or attributes."""
    return refusing("the graph is malformed", _MALFORMED)


def _shows_memory(interface: Interface, graph: ir.Graph) -> bool:
    """With our names and metadata gone: ids looked up in a table made by counting, scattered logits, or a
    last cache tensor that holds raw tokens."""
    tables = (
        flow.operand(node, 0) for node, slot in interface.tokens.uses() if node.op_type == "Gather" and slot
    )
    if any("Range" in flow.operators(flow.upstream(table)) for table in tables):
        return True
    logits = branches.output_in(graph, interface.logits)
    node = logits.producer()
    if "ScatterElements" in flow.operators([logits, *filter(None, node.inputs if node else ())]):
        return True
    last = (branches.output_in(graph, state.present) for state in interface.states[-1:])
    return any(flow.operators(flow.upstream(value)).isdisjoint(PROJECTIONS) for value in last)


def _is_causal(graph: ir.Graph) -> bool:
    """Whether some attention orders its positions: by an attribute, a triangle or a comparison of ranges."""
    counters = [node.outputs[0] for node in graph if node.op_type in ("Range", "CumSum")]
    ranges = flow.downstream(graph, counters)
    return any(
        is_causal_attention(node)
        or node.op_type == "Trilu"
        or (node.op_type in _COMPARISONS and ranges.issuperset(node.inputs))
        or (node.op_type == "Slice" and _is_square(flow.origin(flow.operand(node, 0))))
        for node in graph
    )


def _is_square(value: ir.Value) -> bool:
    """A stored [1, 1, n, n] triangle, as GPT-2 keeps one."""
    tensor = ir.convenience.get_const_tensor(value)
    return tensor is not None and len(tensor.shape) == 4 and tensor.shape[2] == tensor.shape[3]
