"""`transform`: from a model on disk to a folder that holds it with its memory."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.retokenize import in_ids_of
from ngm_onnx.decoder.config import stated_layer_counts
from ngm_onnx.decoder.export import default_folder, exported, is_exportable
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.finder import find_decoder, well_formed
from ngm_onnx.decoder.hosting import check_hosting
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath, check_output
from ngm_onnx.passes.corpus import CorpusPass
from ngm_onnx.passes.ngm import NgmPass
from ngm_onnx.passes.settings import CorpusWeights, NgmSettings
from ngm_onnx.passes.splice import SplicePass, Surgery
from ngm_onnx.pipeline.output import write_folder
from ngm_onnx.pipeline.recipe import Recipe


@dataclass(frozen=True)
class Transformed:
    folder: Path
    model: Path
    """The graph, under the file name that it had."""
    source: Path
    memory: Memory
    nodes_added: int
    copied: list[str]
    left_out: list[str]
    """The files beside the source that were not copied."""
    corpus_switched_off: bool
    """Whether a corpus was given, and left out because the recipe gives it no share."""


def transform(
    model: StrPath,
    output: StrPath | None = None,
    *,
    layers: Iterable[int] | None = None,
    ngrams: Iterable[int] | None = None,
    scale: float | None = None,
    gate: str | None = None,
    recipe: Recipe | StrPath | None = None,
    corpus: StrPath | None = None,
    ngm: bool = True,
    passes: Sequence[SplicePass] = (),
    force: bool = False,
) -> Transformed:
    """Give an .onnx file, its folder or a Hub id an n-gram memory. The source is never changed.

    `layers`, `ngrams`, `scale` and `gate` override the recipe. `corpus` is an index to put inside the
    model, and `passes` are the caller's own, which run last.
    """
    inputs = [
        Path(p) for p in (model, corpus, recipe) if isinstance(p, str | os.PathLike) and Path(p).exists()
    ]
    if not isinstance(recipe, Recipe):
        recipe = Recipe() if recipe is None else Recipe.read(recipe)
    given = {"layers": layers, "ngrams": ngrams, "scale": scale, "gate": gate}
    overrides: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if overrides and not ngm:
        raise NgmError(f"{', '.join(overrides)} cannot be set while NGM is left out")
    weights = recipe.corpus or CorpusWeights()
    if recipe.corpus and corpus is None and not weights.is_off:
        raise NgmError("the recipe has a [corpus] table; give its index with --corpus, or remove the table")
    index = None if corpus is None else Index(corpus)
    steps: list[SplicePass] = []
    if ngm and (recipe.ngm or overrides):
        steps.append(NgmPass(replace(recipe.ngm or NgmSettings(), **overrides)))
    if not (steps or passes or index):
        raise NgmError("there is nothing to add: NGM is left out, and no corpus is given")

    exportable = is_exportable(model)
    path = Path(os.path.abspath(default_folder(model) if exportable else model))  # noqa: PTH100
    folder = Path(output or path.with_name((path.stem if path.is_file() else path.name) + "-ngm"))
    check_output(folder, "model", force=force, sources=inputs)
    with ExitStack() as temporary:
        files = ModelFiles.find(temporary.enter_context(exported(model)) if exportable else model)
        check_hosting(files)
        if index and not weights.is_off:
            steps.insert(0, CorpusPass(temporary.enter_context(in_ids_of(files.folder, index)), weights))
        loaded = files.load()
        memory, nodes_added = _apply(loaded, files, steps, passes)
        copied, left_out = write_folder(
            loaded, files, folder, history_layers=memory.history_layers, force=force, inputs=inputs
        )
    graph = folder / files.graph.relative_to(files.folder)
    switched_off = index is not None and weights.is_off
    return Transformed(folder, graph, files.graph, memory, nodes_added, copied, left_out, switched_off)


def _apply(
    model: ir.Model, files: ModelFiles, ours: list[SplicePass], theirs: Sequence[SplicePass]
) -> tuple[Memory, int]:
    """Returns the record of what was added, and the number of operators."""
    surgery = Surgery(find_decoder(model, stated_layer_counts(files)))
    before = _count_operators(model)
    with well_formed():
        for step in ours:
            step(model)
    for step in theirs:  # an error in the caller's own code keeps its traceback
        step(model)
    surgery.memory.store(model)
    return surgery.memory, _count_operators(model) - before


def _count_operators(model: ir.Model) -> int:
    return sum(node.op_type != "Constant" for node in model.graph.all_nodes())
