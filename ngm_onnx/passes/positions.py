"""Make the passes that change the logits work on just the positions for which logits are computed.

All that a pass knows of the step comes from the values that it was given. So those are cut, and
whatever it makes of them follows.
"""

from collections.abc import Callable

import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.memory import PREFIX
from ngm_onnx.passes.builder import Builder

GIVEN = PREFIX + "given"
"""Starts the name of each [batch, position, n] value that a pass was given."""
_MADE_OF_GIVEN_IN_FORMAT_1 = PREFIX + "corpus_context"

Cut = Callable[[ir.Value], ir.Value]
"""From [batch, position, n] to [batch, kept, n]."""


def sources_of(after: ir.Value, before: ir.Value) -> set[ir.Value]:
    """All that the logits `after` are made of, back to the logits `before` and the given values."""
    return flow.behind([after], stop=lambda value: value is before or _is_given(value)) - {before}


def cut_sources(build: Builder, after: ir.Value, before: ir.Value, cut: Cut) -> None:
    """Make `after` from cut values. A node that also serves the rest of the model is copied."""
    graph, sources = build.graph, sources_of(after, before)
    of_logits = flow.downstream(graph, [before])
    shared = flow.behind([before, *(output for output in graph.outputs if output not in of_logits)])
    replaced: dict[ir.Value | None, ir.Value] = {}
    for node in [node for node in graph if not sources.isdisjoint(node.outputs)]:
        if _is_given(value := node.outputs[0]):
            replaced[value] = cut(value)
        elif not replaced.keys().isdisjoint(node.inputs):
            inputs = [replaced.get(value, value) for value in node.inputs]
            if shared.isdisjoint(node.outputs):
                for slot, new in enumerate(inputs):
                    node.replace_input_with(slot, new)
            else:
                build.add(copy := flow.copy(node, inputs))
                replaced.update(zip(node.outputs, copy.outputs, strict=True))
    build.model.graph.sort()


def _is_given(value: ir.Value) -> bool:
    made = (str(node.outputs[0].name) for node, slot in value.uses() if slot == 0)
    return str(value.name).startswith(GIVEN) or any(
        name.startswith(_MADE_OF_GIVEN_IN_FORMAT_1) for name in made
    )
