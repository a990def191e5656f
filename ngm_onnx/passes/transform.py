"""`transform`: from a model on disk to a folder that holds it with its memory."""

import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ngm_onnx.corpus.index import Index
from ngm_onnx.decoder.config import stated_layer_counts
from ngm_onnx.decoder.export import default_folder, exported, is_exportable
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.finder import find_decoder, well_formed
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath, check_output
from ngm_onnx.passes.corpus import CorpusPass
from ngm_onnx.passes.ngm import NgmPass
from ngm_onnx.passes.output import write_folder
from ngm_onnx.passes.recipe import NgmSettings, Recipe
from ngm_onnx.passes.splice import SplicePass, Surgery


@dataclass(frozen=True)
class Transformed:
    folder: Path
    model: Path
    """The graph, under the file name that it had."""
    source: Path
    memory: Memory
    nodes_added: int
    left_out: list[str]
    """The files beside the source that were not copied."""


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
    steps: list[SplicePass] = []
    if corpus is not None:  # first, so that NGM can share its wider window
        steps.append(CorpusPass(Index(corpus), recipe.corpus))
    elif recipe.corpus and not recipe.ngm:
        raise NgmError("the recipe holds only corpus weights; give their index with --corpus")
    if ngm and (recipe.ngm or overrides):
        steps.append(NgmPass(replace(recipe.ngm or NgmSettings(), **overrides)))
    if not (steps or passes):
        raise NgmError("there is nothing to add: NGM is left out, and no corpus is given")

    exportable = is_exportable(model)
    path = Path(os.path.abspath(default_folder(model) if exportable else model))  # noqa: PTH100
    folder = Path(output or path.with_name((path.stem if path.is_file() else path.name) + "-ngm"))
    check_output(folder, "model", force=force, sources=inputs)
    with exported(model) if exportable else nullcontext(model) as source:
        return _apply(ModelFiles.find(source), folder, steps, passes, force, inputs)


def _apply(
    files: ModelFiles,
    folder: Path,
    steps: list[SplicePass],
    passes: Sequence[SplicePass],
    force: bool,
    inputs: list[Path],
) -> Transformed:
    for step in steps:
        if isinstance(step, CorpusPass):
            step.index.check_tokenizer(files.folder)
    loaded = files.load()
    surgery = Surgery(find_decoder(loaded, stated_layer_counts(files)))
    before = _count_operators(loaded)
    with well_formed():
        for step in steps:
            step(loaded)
    for step in passes:
        step(loaded)
    history_layers = surgery.memory.history_layers
    left_out = write_folder(loaded, files, folder, history_layers=history_layers, force=force, inputs=inputs)
    graph = folder / files.graph.relative_to(files.folder)
    return Transformed(
        folder, graph, files.graph, surgery.memory, _count_operators(loaded) - before, left_out
    )


def _count_operators(model: ir.Model) -> int:
    return sum(node.op_type != "Constant" for node in model.graph.all_nodes())
