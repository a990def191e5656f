"""`transform`: from a model on disk to a folder that holds it with its memory."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ngm_onnx.decoder.config import stated_layer_counts
from ngm_onnx.decoder.export import default_folder, exported, is_exportable
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.finder import find_decoder, well_formed
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.decoder.hosting import check_hosting
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError, naming_extras
from ngm_onnx.folders import StrPath, check_output
from ngm_onnx.passes.corpus import CorpusPass, check_neighbours, scorer
from ngm_onnx.passes.corpus.stored import NAMES_FILE
from ngm_onnx.passes.ngm import NgmPass
from ngm_onnx.passes.settings import NgmSettings, checked_strength
from ngm_onnx.passes.splice import SplicePass, Surgery
from ngm_onnx.pipeline.corpus import names_record, open_corpus, pruned, saved_keys
from ngm_onnx.pipeline.output import write_folder
from ngm_onnx.pipeline.recipe import Recipe
from ngm_onnx.text.documents import as_paths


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
    """Whether a corpus was given, and left out because it would add nothing."""
    tables: Path | None
    """The data file that holds the corpus."""


def transform(
    model: StrPath,
    output: StrPath | None = None,
    *,
    layers: Iterable[int] | None = None,
    ngrams: Iterable[int] | None = None,
    scale: float | None = None,
    gate: str | None = None,
    recipe: Recipe | StrPath | None = None,
    corpus: StrPath | Iterable[StrPath] | None = None,
    fields: Sequence[str] | None = None,
    neighbours: bool | None = None,
    strength: float | None = None,
    adjustable: bool | None = None,
    corpus_size: int | str | None = None,
    ngm: bool = True,
    passes: Sequence[SplicePass] = (),
    device: str = "cpu",
    force: bool = False,
) -> Transformed:
    """Give an .onnx file, its folder or a Hub id an n-gram memory. The source is never changed.

    `layers`, `ngrams`, `scale` and `gate` override the recipe. `corpus` is indexes, texts and folders to put
    inside the model. A model that has a memory gets that corpus in place of its own, and keeps all else
    that is not given here. `device` computes the neighbours' keys. `passes` are the caller's own, run last.
    """
    sources = [] if corpus is None else as_paths(corpus)
    if corpus is not None and not sources:
        raise NgmError("the corpus is an empty list")
    if missing := [path for path in sources if not path.exists()]:
        raise NgmError(f"{missing[0]} does not exist")
    inputs = [
        Path(p) for p in (model, *sources, recipe) if isinstance(p, str | os.PathLike) and Path(p).exists()
    ]
    overrides = _stated(layers=layers, ngrams=ngrams, scale=scale, gate=gate)
    if overrides and not ngm:
        raise NgmError(f"{', '.join(overrides)} cannot be set while NGM is left out")
    options = _stated(
        neighbours=neighbours, strength=strength, adjustable=adjustable, corpus_size=corpus_size
    )
    if not sources and (stray := options | _stated(field=fields)):
        raise NgmError(f"--{next(iter(stray)).replace('_', '-')} takes --corpus, even if the model has one")
    if recipe is not None and not isinstance(recipe, Recipe):
        recipe = Recipe.read(recipe)
    if recipe and recipe.corpus and not recipe.corpus.is_off and not sources:
        raise NgmError("the recipe has weights for a corpus; give it with --corpus, or remove them")

    exportable = is_exportable(model)
    path = Path(os.path.abspath(default_folder(model) if exportable else model))  # noqa: PTH100
    folder = Path(output or path.with_name((path.stem if path.is_file() else path.name) + "-ngm"))
    check_output(folder, "model", force=force, sources=inputs)
    with ExitStack() as temporary, naming_extras():
        files = ModelFiles.find(temporary.enter_context(exported(model)) if exportable else model)
        check_hosting(files)
        loaded = files.load()
        earlier, removed = _take_out_memory(loaded, passes) if sources else (None, [])
        recipe = recipe or (Recipe.of(earlier) if earlier else Recipe())
        options = _stated(**_corpus_options(earlier, recipe)) | options
        corpus_pass = None
        if sources and not _adds_nothing(recipe, options):
            corpus_pass = _corpus_pass(files, sources, fields, recipe, folder, device, temporary, **options)
        steps: list[SplicePass] = [corpus_pass] if corpus_pass else []  # first, so that NGM shares its window
        if ngm and (recipe.ngm or overrides):
            steps.append(NgmPass(replace(recipe.ngm or NgmSettings(), **overrides)))
        if not (steps or passes or sources):
            raise NgmError("there is nothing to add: NGM is left out, and no corpus is given")
        raised = earlier.history_layers if earlier else 0
        stated = {name: count - raised for name, count in stated_layer_counts(files).items()}
        memory, nodes_added = _apply(loaded, stated, steps, passes)
        if memory.history_layers < raised:
            raise NgmError("nothing would be left of the model's memory; use the original model")
        extra = {NAMES_FILE: names_record(corpus_pass.index)} if corpus_pass else {}
        written = write_folder(
            loaded,
            files,
            folder,
            memory.history_layers - raised,
            extra,
            force=force,
            inputs=inputs,
            removed=removed,
        )
    graph, switched_off = folder / files.graph.relative_to(files.folder), bool(sources) and not corpus_pass
    return Transformed(
        folder,
        graph,
        files.graph,
        memory,
        nodes_added,
        written.copied,
        written.left_out,
        switched_off,
        written.tables,
    )


def _stated(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _take_out_memory(
    model: ir.Model, passes: Sequence[SplicePass]
) -> tuple[Memory | None, list[ir.ExternalTensor]]:
    """Returns its record, and those of its tensors that lie in data files."""
    before = list(model.graph.initializers.values())
    if (memory := Memory.of(model)) is not None:
        if memory.passes and not passes:
            raise NgmError(f"the model holds {memory.passes[0]}, a pass of your own; give it again in Python")
        with well_formed():
            remove_memory(model)
    gone = (value.const_value for value in before if value.name not in model.graph.initializers)
    return memory, [tensor for tensor in gone if isinstance(tensor, ir.ExternalTensor)]


def _corpus_options(earlier: Memory | None, recipe: Recipe) -> dict[str, Any]:
    """What holds unless the caller says otherwise."""
    had = (earlier and earlier.corpus) or {}
    neighbours = recipe.corpus.uses_neighbours if recipe.corpus else had.get("neighbours")
    kept = {name: had.get(name) for name in ("strength", "adjustable")}
    return kept | {"neighbours": neighbours, "corpus_size": had.get("pruned_to")}


def _adds_nothing(recipe: Recipe, options: dict[str, Any]) -> bool:
    """Then the text must stay out of the model."""
    is_turned_down = checked_strength(options.get("strength", 1)) == 0 and not options.get("adjustable")
    return is_turned_down or (recipe.corpus is not None and recipe.corpus.is_off)


def _corpus_pass(
    files: ModelFiles,
    sources: list[Path],
    fields: Sequence[str] | None,
    recipe: Recipe,
    output: Path,
    device: str,
    temporary: ExitStack,
    neighbours: bool = False,
    corpus_size: int | str | None = None,
    **options: Any,
) -> CorpusPass:
    check_neighbours(recipe.corpus, neighbours)  # before the long work
    index = open_corpus(sources, files.folder, fields, temporary)
    if corpus_size is not None:
        index = pruned(index, corpus_size, scorer.plan_for(recipe.corpus), neighbours, temporary)
        options["pruned_to"] = corpus_size
    if not neighbours:
        return CorpusPass(index, recipe.corpus, **options)
    from ngm_onnx.pipeline.keys import keys_of  # it runs the model, and so needs a runtime

    keys = keys_of(files, index, saved_keys(index, sources, output, temporary), device)
    return CorpusPass(index, recipe.corpus, keys, **options)


def _apply(
    model: ir.Model, stated: dict[str, int], ours: list[SplicePass], theirs: Sequence[SplicePass]
) -> tuple[Memory, int]:
    """Returns the record of what was added, and the number of operators."""
    surgery = Surgery(find_decoder(model, stated))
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
