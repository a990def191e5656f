"""Look inside a graph: where its hooks sit, how exact its numbers are, and the values to read out of it."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass

import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.finder import Body, find_decoder
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import HOOK, PREFIX, Memory, hooks, remove_memory

EMBEDDING, UNMIXED = "probe.embedding", "probe.unmixed"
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
    packs_rows: bool


def survey(model: ir.Model, memory: Memory) -> Survey:
    """Compare the hooks with the places found afresh in the base. This leaves `model` as that base."""
    graphs = Interface.of(model.graph).bodies()
    found = [{label: _place(chain) for label, chain in _hooks_by_label(g).items()} for g in graphs]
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
        packs_rows=any(map(decoder.interface.packs_rows, nodes)),
    )


_Place = tuple[ir.Value, Set[tuple[ir.Node, int]]]


def _hooks_by_label(graph: ir.Graph) -> dict[str, list[ir.Node]]:
    """Where several passes hook one place, each hook takes the output of the one before."""
    chains: dict[str, list[ir.Node]] = {}
    for hook in hooks(graph):
        chains.setdefault(str(hook.name).removeprefix(HOOK).partition("/")[0], []).append(hook)
    return chains


def _place(chain: list[ir.Node]) -> _Place:
    """The base model's value that these hooks replace, and the base model's readers that get the result."""
    uses = chain[-1].outputs[0].uses()
    return flow.operand(chain[0], 0), {use for use in uses if not str(use.node.name).startswith(PREFIX)}


def _faults(body: Body, found: dict[str, _Place], memory: Memory) -> Iterator[str]:
    outputs = {f"layer.{index}": output for index, output in enumerate(body.layers)}
    recorded = [f"layer.{index}" for index in (memory.ngm or {}).get("layers", [])]
    recorded += ["logits"] * bool(memory.corpus)
    for label in recorded:
        if label not in found:
            yield f"the record has a memory at {label}, and the graph has none there"
    for label, (value, readers) in found.items():
        if label not in recorded and not memory.passes:
            yield f"the graph has a memory at {label}, and the record has none there"
        if label == "logits":
            continue
        output = outputs.get(label)
        if output is None or value is not output.parts[0]:
            actual = next((name for name, other in outputs.items() if other.parts[0] is value), value.name)
            yield f"the memory of {label} is added to {actual} instead"
        elif readers != ({(output.skip_norm, 0)} if output.skip_norm else set(value.uses())):
            yield f"the memory of {label} does not reach exactly the readers of that layer's output"


def probe_base(model: ir.Model, layers: list[int]) -> None:
    """Remove the memory. Output the dequantised embedding, and the stream after each of `layers`."""
    remove_memory(model)
    decoder = find_decoder(model)
    sums: list[dict[str, list[ir.Value]]] = []
    for body in decoder.bodies:
        rows = decoder.interface.tokens
        if body.embedding.nodes:
            body.graph.extend(lookup := body.embedding.lookup(rows))
            for number, node in enumerate(lookup):
                rows = node.outputs[0]
                node.name = rows.name = f"{EMBEDDING}.{len(sums)}.{number}.lookup"
        sums.append({EMBEDDING: [rows]} | {STREAM.format(i): list(body.layers[i].parts) for i in layers})
    _output(decoder.interface, sums)


def probe_memory(model: ir.Model, found: Survey) -> None:
    """Output the stream and the term at each recorded layer, and the logits before they are mixed."""
    interface, sums = Interface.of(model.graph), []
    values = ir.convenience.create_value_mapping(model.graph)
    for graph, parts in zip(interface.bodies(), found.parts, strict=True):
        # The branches of a merged export may each have a value of the same name.
        named = {**values} | {str(value.name): value for node in graph for value in node.outputs}
        first = {label: chain[0] for label, chain in _hooks_by_label(graph).items()}
        wanted = {UNMIXED: [flow.operand(first["logits"], 0)]} if "logits" in first else {}
        for layer, others in parts.items():
            hook = first[f"layer.{layer}"]
            wanted[STREAM.format(layer)] = [flow.operand(hook, 0), *(named[name] for name in others)]
            wanted[TERM.format(layer)] = [flow.operand(hook, 1)]
        sums.append(wanted)
    _output(interface, sums)


def _output(interface: Interface, sums: list[dict[str, list[ir.Value]]]) -> None:
    """Make an fp32 output of the sum of each list. `sums` has an entry for each body."""
    fp32 = ir.DataType.FLOAT
    for number, (graph, wanted) in enumerate(zip(interface.bodies(), sums, strict=True)):
        for name, parts in wanted.items():
            nodes = [ir.node("Cast", [part], {"to": fp32}) for part in parts]
            nodes.append(ir.node("Sum", [cast.outputs[0] for cast in nodes]))
            for index, node in enumerate(nodes):
                node.name = node.outputs[0].name = f"{name}.{number}.{index}"
                node.outputs[0].dtype = fp32
            graph.extend(nodes)
            graph.outputs.append(nodes[-1].outputs[0])
    if len(sums) > 1 and (switch := interface.logits.producer()):
        before = len(switch.outputs)
        switch.resize_outputs(before + len(sums[0]))
        interface.graph.outputs.extend(switch.outputs[before:])
    for value, name in zip(reversed(interface.graph.outputs), reversed(sums[0]), strict=False):
        value.name, value.dtype = name, fp32
