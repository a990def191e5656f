"""Look inside a graph: where its hooks sit, how exact its numbers are, and the values to read out of it."""

from collections.abc import Iterator, Set
from dataclasses import dataclass

import onnx_ir as ir

from ngm_onnx.decoder import branches, flow, hooks, quantised
from ngm_onnx.decoder.finder import Body, find_decoder
from ngm_onnx.decoder.head import final_state
from ngm_onnx.decoder.hooks import LOGITS, Place, hooks_in, remove_memory
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import Memory, is_ours
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.taps import tap

EMBEDDING, UNMIXED, MIXED, STATE = "probe.embedding", "probe.unmixed", "probe.mixed", "probe.state"
STREAM, TERM = "probe.stream.{}", "probe.term.{}"

_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class Survey:
    """What a transformed graph shows before it is run."""

    faults: list[str]
    """Where the hooks are not as the record says."""
    parts: list[dict[int, list[str]]]
    """For each body and recorded layer, the names of what the hook's input lacks to be the stream."""
    width: int | None
    """Known only where NGM needs it."""
    half: bool
    quantised: bool
    closes_gaps: bool


def survey(model: ir.Model, memory: Memory) -> Survey:
    """Compare the hooks with the places found afresh in the base. This leaves `model` as that base."""
    found = [
        {place: _seat(chain) for place, chain in hooks_in(body).items()}
        for body in branches.bodies(model.graph)
    ]
    remove_memory(model)
    decoder = find_decoder(model, {"its record": memory.num_layers})
    layers = memory.ngm["layers"] if memory.ngm else []
    faults = [fault for pair in zip(decoder.bodies, found, strict=True) for fault in _faults(*pair, memory)]
    nodes = list(model.graph.all_nodes())
    values = [*model.graph.inputs, *(value for node in nodes for value in (*node.inputs, *node.outputs))]
    return Survey(
        list(dict.fromkeys(faults)),
        [
            {i: [str(part.name) for part in body.layers[i].parts[1:]] for i in layers if not faults}
            for body in decoder.bodies
        ],
        decoder.hidden_size if layers or decoder.interface.takes_embeddings else None,
        half=any(value is not None and value.dtype in _HALF for value in values),
        quantised=any(map(quantised.is_quantised, nodes)),
        closes_gaps=decoder.interface.closes_gaps,
    )


_Seat = tuple[ir.Value, Set[tuple[ir.Node, int]]]


def _seat(chain: list[ir.Node]) -> _Seat:
    """The base model's value that these hooks replace, and the base model's readers that get the result."""
    return flow.operand(chain[0], 0), {use for use in chain[-1].outputs[0].uses() if not is_ours(use.node)}


def _faults(body: Body, found: dict[Place, _Seat], memory: Memory) -> Iterator[str]:
    recorded = (memory.ngm or {}).get("layers", []) + [LOGITS] * memory.has_text
    for place in recorded:
        if place not in found:
            yield f"the record has a memory at {hooks.label(place)}, and the graph has none there"
    for place, (value, readers) in found.items():
        label = hooks.label(place)
        if place not in recorded and not memory.passes:
            yield f"the graph has a memory at {label}, and the record has none there"
        if place is None:
            continue
        actual = next((layer for layer, output in enumerate(body.layers) if output.parts[0] is value), None)
        if actual != place:
            where = value.name if actual is None else hooks.label(actual)
            yield f"the memory of {label} is added to {where} instead"
        elif readers != ({(norm, 0)} if (norm := body.layers[place].skip_norm) else set(value.uses())):
            yield f"the memory of {label} does not reach exactly the readers of that layer's output"


def tap_base(model: ir.Model, num_layers: int, layers: list[int]) -> None:
    """Remove the memory. Output the dequantised embedding, and the stream after each of `layers`."""
    remove_memory(model)
    decoder, sums = find_decoder(model, {"its record": num_layers}), []
    for body in decoder.bodies:
        streams = {STREAM.format(layer): body.layers[layer].parts for layer in layers}
        if layers:
            tokens, embedding = decoder.interface.tokens, body.embedding
            rows = Builder(model, body.graph).add(*embedding.lookup(tokens)) if embedding.nodes else tokens
            streams[EMBEDDING] = (rows,)
        sums.append(streams)
    tap(model, sums)


def tap_memory(model: ir.Model, found: Survey, memory: Memory) -> None:
    """Output the stream and the term at each recorded layer, and the logits around a corpus and terms."""
    last_only = Interface.of(model.graph).gives_one_position
    values, sums = ir.convenience.create_value_mapping(model.graph), []
    for body, parts in zip(branches.bodies(model.graph), found.parts, strict=True):
        # Two bodies may each have a value of the same name.
        named = {**values} | {str(value.name): value for node in body for value in node.outputs}
        chains = hooks_in(body)
        first, wanted = {place: chain[0] for place, chain in chains.items()}, {}
        if memory.has_text:  # the corpus has two hooks, and the terms five. A user's own come after them
            last = 2 * bool(memory.corpus) + 3 if memory.terms else 0
            wanted = _around(Builder(model, body), first[LOGITS], chains[LOGITS][last])
            if (memory.corpus or {}).get("neighbours"):
                wanted[STATE] = [final_state(wanted[UNMIXED][0], last_only)]
        for layer, others in parts.items():
            wanted[STREAM.format(layer)] = [flow.operand(first[layer], 0), *(named[name] for name in others)]
            wanted[TERM.format(layer)] = [flow.operand(first[layer], 1)]
        sums.append(wanted)
    model.graph.sort()
    tap(model, sums)


def _around(build: Builder, first: ir.Node, last: ir.Node) -> dict[str, list[ir.Value]]:
    """A hook must still work in place (see `replace_logits`), so it gets a copy, and a copy is read."""
    before, after = flow.operand(first, 0), last.outputs[0]
    readers, copy = before.uses(), build.op("Max", before, before)
    for node, slot in readers:
        node.replace_input_with(slot, copy)
    return {UNMIXED: [before], MIXED: [build.op("Max", after, after)]}
