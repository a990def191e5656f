"""Look inside a graph: where its hooks sit, how exact its numbers are, and the values to read out of it."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass

import onnx_ir as ir

from ngm_onnx.decoder import branches, flow, hooks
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
_QUANTISED = re.compile("Quant|Integer|NBits|Bnb4|^QMoE")


@dataclass(frozen=True)
class Survey:
    """What a transformed graph shows before it is run."""

    faults: list[str]
    """Where the hooks are not as the record says."""
    parts: list[dict[int, list[str]]]
    """For each body and recorded layer, the names of what the hook's input lacks to be the stream."""
    width: int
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
        decoder.hidden_size,
        half=any(value is not None and value.dtype in _HALF for value in values),
        quantised=any(_QUANTISED.search(node.op_type) for node in nodes),
        closes_gaps=decoder.interface.closes_gaps,
    )


_Seat = tuple[ir.Value, Set[tuple[ir.Node, int]]]


def _seat(chain: list[ir.Node]) -> _Seat:
    """The base model's value that these hooks replace, and the base model's readers that get the result."""
    return flow.operand(chain[0], 0), {use for use in chain[-1].outputs[0].uses() if not is_ours(use.node)}


def _faults(body: Body, found: dict[Place, _Seat], memory: Memory) -> Iterator[str]:
    recorded = (memory.ngm or {}).get("layers", []) + [LOGITS] * bool(memory.corpus)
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
        tokens, embedding = decoder.interface.tokens, body.embedding
        rows = Builder(model, body.graph).add(*embedding.lookup(tokens)) if embedding.nodes else tokens
        sums.append({EMBEDDING: (rows,)} | streams)
    tap(model, sums)


def tap_memory(model: ir.Model, found: Survey, memory: Memory) -> None:
    """Output the stream and the term at each recorded layer, and what goes into and comes out of a corpus."""
    last_only = Interface.of(model.graph).gives_one_position
    values, sums = ir.convenience.create_value_mapping(model.graph), []
    for body, parts in zip(branches.bodies(model.graph), found.parts, strict=True):
        # Two bodies may each have a value of the same name.
        named = {**values} | {str(value.name): value for node in body for value in node.outputs}
        first = {place: chain[0] for place, chain in hooks_in(body).items()}
        wanted = {}
        if memory.corpus:  # it comes before any pass of the user's own
            wanted = _around_the_corpus(Builder(model, body), first[LOGITS])
            if memory.corpus.get("neighbours"):
                wanted[STATE] = [final_state(wanted[UNMIXED][0], last_only)]
        for layer, others in parts.items():
            wanted[STREAM.format(layer)] = [flow.operand(first[layer], 0), *(named[name] for name in others)]
            wanted[TERM.format(layer)] = [flow.operand(first[layer], 1)]
        sums.append(wanted)
    model.graph.sort()
    tap(model, sums)


def _around_the_corpus(build: Builder, hook: ir.Node) -> dict[str, list[ir.Value]]:
    """The hook must still work in place (see `replace_logits`), so it gets a copy, and a copy is read."""
    before, after = flow.operand(hook, 0), hook.outputs[0]
    hook.replace_input_with(0, build.op("Max", before, before))
    return {UNMIXED: [before], MIXED: [build.op("Max", after, after)]}
