"""Put the findings together, and check them against each other and against the configs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.embedding import Embedding, find_embedding
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import has_memory
from ngm_onnx.decoder.stream import PROJECTIONS, LayerOutput, find_layers
from ngm_onnx.errors import NgmError, first_line

_HAS_MEMORY = "the model already has an n-gram memory; start from the original"


@dataclass(frozen=True)
class Body:
    """One whole decoder. A merged export has two, with and without a past."""

    graph: ir.Graph
    embedding: Embedding
    layers: list[LayerOutput]


@dataclass(frozen=True)
class Decoder:
    """The places in a model where a memory can be spliced in."""

    model: ir.Model
    interface: Interface
    bodies: list[Body]

    @property
    def num_layers(self) -> int:
        return len(self.bodies[0].layers)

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
        if has_memory(model):
            raise NgmError(_HAS_MEMORY)
        if name := next(filter(interface.may_hide_state, interface.inputs), None):
            raise NgmError(
                f"the input {name!r} may be a cache or a mask, which the memory must follow; they are known "
                "by the names past_key_values.N.key, past_key_values.N.value and attention_mask"
            )
        decoder = Decoder(model, interface, [_body(interface, graph) for graph in interface.bodies()])
    counts = {"its other branch": len(decoder.bodies[-1].layers), **(stated_layers or {})}
    for source, count in counts.items():
        if count != decoder.num_layers:
            raise NgmError(f"the graph shows {decoder.num_layers} layers, but {source} says {count}")
    return decoder


@contextmanager
def well_formed() -> Iterator[None]:
    """A damaged file can still parse, into nodes that lack inputs, types or attributes."""
    try:
        yield
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        ir.passes.PassError,
        ir.serde.SerdeError,
    ) as error:
        raise NgmError(f"the graph is malformed: {first_line(error)}") from error


def _body(interface: Interface, graph: ir.Graph) -> Body:
    if not interface.states and not _is_causal(graph):
        raise NgmError("not a decoder: no cache and no causal mask, so this looks like an encoder")
    embedding = find_embedding(interface, graph)
    if _shows_memory(interface, graph, embedding):
        raise NgmError(_HAS_MEMORY)
    pasts = {state.past for state in interface.states if state.past}
    layers = find_layers(graph, embedding, interface.output_in(graph, interface.logits), pasts)
    if any(state.layer >= len(layers) for state in interface.states):
        raise NgmError(f"the cache is numbered beyond the {len(layers)} layers that the graph shows")
    return Body(graph, embedding, layers)


def _shows_memory(interface: Interface, graph: ir.Graph, embedding: Embedding) -> bool:
    """With our names and metadata gone: a second lookup, scattered logits, or a cache of raw tokens."""
    readers = embedding.table.consumers() if embedding.table else ()
    lookups = [node for node in readers if node.graph is graph and node.op_type.startswith("Gather")]
    ends = [interface.logits, *(state.present for state in interface.states[-1:])]
    logits, *last_cache = (interface.output_in(graph, value) for value in ends)
    return (
        len(lookups) > 1
        or flow.operators({logits}) == {"ScatterElements"}
        or any(flow.operators(flow.upstream(value)).isdisjoint(PROJECTIONS) for value in last_cache)
    )


def _is_causal(graph: ir.Graph) -> bool:
    """Whether some attention orders its positions: by an attribute, a triangle or a comparison of ranges."""
    ranges = flow.downstream(
        graph, [node.outputs[0] for node in graph if node.op_type in ("Range", "CumSum")]
    )
    for node in graph:
        flags = (node.attributes.get_int(name) for name in ("is_causal", "unidirectional"))
        if any(flags) or node.op_type in ("GroupQueryAttention", "Trilu"):
            return True
        if node.op_type in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual") and ranges.issuperset(
            node.inputs
        ):
            return True
        if node.op_type == "Slice" and _is_square(flow.origin(flow.operand(node, 0))):
            return True
    return False


def _is_square(value: ir.Value) -> bool:
    """A stored [1, 1, n, n] triangle, as GPT-2 keeps one."""
    tensor = ir.convenience.get_const_tensor(value)
    return tensor is not None and len(tensor.shape) == 4 and tensor.shape[2] == tensor.shape[3]
