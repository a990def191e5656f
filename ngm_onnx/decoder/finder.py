"""Put the findings together, and check them against each other and against the configs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ngm_onnx.decoder import branches, signs
from ngm_onnx.decoder.embedding import Embedding, find_embedding
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import has_memory
from ngm_onnx.decoder.stream import LayerOutput, find_layers
from ngm_onnx.errors import NgmError, NoPlaceForNgm, refusing

_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, ir.passes.PassError, ir.serde.SerdeError)


class Body:
    """One whole decoder. Its embedding and its layers are looked for only when they are asked for."""

    def __init__(self, interface: Interface, graph: ir.Graph, stated_layers: Mapping[str, int]) -> None:
        self.graph, self._interface, self._stated_layers = graph, interface, stated_layers
        # As they are before any pass, which would change what the search sees.
        self._nodes, self._logits = list(graph), branches.output_in(graph, interface.logits)

    @cached_property
    def embedding(self) -> Embedding:
        with well_formed():
            return find_embedding(self._interface, self._nodes)

    @cached_property
    def layers(self) -> list[LayerOutput]:
        states = self._interface.states
        with well_formed():
            pasts = {state.past for state in states if state.past}
            layers = find_layers(
                self._nodes, self.embedding, self._logits, pasts, set(self._interface.encoded)
            )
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
    first_history_layer: int
    """The number that hosts expect of a further cache layer."""

    @property
    def hidden_size(self) -> int:
        return self.bodies[0].embedding.width

    def why_no_ngm(self) -> str | None:
        """None if every layer's output is found."""
        try:
            for body in self.bodies:
                _ = body.layers
        except NoPlaceForNgm as error:
            return str(error)
        return None


def find_decoder(
    model: ir.Model, stated_layers: Mapping[str, int] | None = None, sharing_layers: int = 0
) -> Decoder:
    """Follow the dataflow of a model that has no memory yet. Local functions are inlined in place.

    `sharing_layers` are the last ones, which the config says have no cache of their own.
    """
    with well_formed():
        if model.functions:
            InlinePass()(model)
        model.graph.sort()
        interface = Interface.of(model.graph)
        graphs = branches.bodies(model.graph)
        if has_memory(model) or any(signs.shows_memory(interface, graph) for graph in graphs):
            raise NgmError("the model already has an n-gram memory; start from the original")
        if name := next(filter(interface.may_hide_state, interface.inputs), None):
            raise NgmError(
                f"the input {name!r} may be a cache or a mask, which the memory must follow; they are known "
                "by the names past_key_values.N.key, past_key_values.N.value and attention_mask"
            )
        if not (interface.states or interface.encoded or all(map(signs.is_causal, graphs))):
            raise NgmError("not a decoder: no cache and no causal mask, so this looks like an encoder")
    stated = dict(stated_layers or {})
    bodies = [Body(interface, graph, stated) for graph in graphs]
    cached = max((state.layer + 1 for state in interface.states), default=0)
    count = _count_layers(bodies[0], stated, cached)
    stated.setdefault("its other branch", count)
    return Decoder(model, interface, bodies, count, cached if cached == count - sharing_layers else count)


def _count_layers(body: Body, stated: Mapping[str, int], cached: int) -> int:
    """The stream settles it, if the configs and the cache do not agree and it can."""
    counts = set(stated.values())
    if len(counts) == 1 and cached in (0, *counts):
        return counts.pop()
    try:
        return len(body.layers)
    except NoPlaceForNgm as error:
        if len(counts) > 1 or cached > max(counts, default=cached):
            raise NgmError(f"the cache has {cached} layers, and the configs say {dict(stated)}") from error
        return max(counts, default=cached)


def well_formed() -> AbstractContextManager[None]:
    """A damaged file can still parse, into nodes that lack inputs, types or attributes."""
    return refusing("the graph is malformed", _MALFORMED)
