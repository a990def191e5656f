"""`transform`: from a model on disk to a folder that holds it with its memory."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ngm_onnx.decoder.config import source_kind
from ngm_onnx.decoder.export import default_folder, exported, is_exportable
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.finder import well_formed
from ngm_onnx.decoder.hosting import check_hosting
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError, naming_extras
from ngm_onnx.folders import StrPath, check_output, new_folder
from ngm_onnx.passes.splice import SplicePass
from ngm_onnx.passes.stored_corpus import NAMES_FILE
from ngm_onnx.pipeline.corpus import names_record
from ngm_onnx.pipeline.graph import Graph
from ngm_onnx.pipeline.output import Output
from ngm_onnx.pipeline.recipe import Recipe
from ngm_onnx.pipeline.request import Passes, Request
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
    """Whether a corpus or terms were given, and left out because they would add nothing."""
    tables: Path | None
    """The data file that holds the corpus and the terms."""
    other_graphs: dict[str, str | None]
    """The model's other graphs, by name: None for one that is transformed too, or else why it is not."""
    why_no_ngm: str | None
    """If NGM was left out for want of a place."""
    takes: str
    """prompt; or an encoder-decoder's source: text, audio or image."""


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
    terms: StrPath | None = None,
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
    inside the model, and `terms` a file with a word or phrase on each line. A model that has a memory gets
    these in place of its own, and keeps all else that is not given here. `device` computes the neighbours'
    keys. `passes` are the caller's own, run last. Of a folder, every form of the decoder is transformed.
    """
    sources = [] if corpus is None else as_paths(corpus)
    if corpus is not None and not sources:
        raise NgmError("the corpus is an empty list")
    request = Request(
        sources,
        fields,
        None if terms is None else Path(terms),
        recipe if recipe is None or isinstance(recipe, Recipe) else Recipe.read(recipe),
        ngm,
        _stated(layers=layers, ngrams=ngrams, scale=scale, gate=gate),
        _stated(neighbours=neighbours, strength=strength, adjustable=adjustable, corpus_size=corpus_size),
        device,
    )
    named = (path for path in (model, *sources, terms, recipe) if isinstance(path, str | os.PathLike))
    inputs, exportable = [Path(path) for path in named if Path(path).exists()], is_exportable(model)
    path = Path(os.path.abspath(default_folder(model) if exportable else model))  # noqa: PTH100
    folder = Path(output or path.with_name((path.stem if path.is_file() else path.name) + "-ngm"))
    check_output(folder, "model", force=force, sources=inputs)
    with ExitStack() as temporary, naming_extras():
        source = Path(temporary.enter_context(exported(model)) if exportable else model)
        check_hosting(files := ModelFiles.find(source, any_precision=True))
        loaded = files.load()
        with well_formed():
            ours = request.passes(files, loaded, folder, temporary)
        if not (any(ours) or passes or request.has_text):
            raise NgmError("there is nothing to add: NGM is left out, and no corpus is given")
        main = Graph(files, loaded, request, ours, passes)
        others = files.forms() if source.is_dir() else list(filter(None, [files.partner()]))
        inputs += [files.graph, *files.data_files(loaded)]
        with new_folder(folder, "model", force=force, sources=inputs) as staged:
            return _write(main, others, ours, folder, staged)


def _stated(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _write(main: Graph, others: list[ModelFiles], ours: Passes, folder: Path, staged: Path) -> Transformed:
    files = main.files
    output = Output(files, main.interface, main.more_layers, staged)
    tables = output.add_graph(files, main.model, main.removed)
    outcomes: dict[str, str | None] = {}
    for other in others:
        if other.graph.name in outcomes:
            continue
        partner = other.partner()
        halves = [other, partner] if partner in others else [other]  # neither is of use alone
        try:
            graphs, problem = [main.alike(half) for half in filter(None, halves)], None
        except NgmError as error:
            if partner == files:
                raise NgmError(f"{other.graph.name}: {error}") from error
            graphs, problem = [], str(error)
        for graph in graphs:
            output.add_graph(graph.files, graph.model, graph.removed)
        outcomes |= {half.graph.name: problem for half in filter(None, halves)}
    output.finish({NAMES_FILE: names_record(ours.corpus.index)} if ours.corpus else {})
    outcomes |= output.unreadable
    switched_off = bool(main.request.sources and not ours.corpus) or bool(
        main.request.terms and not ours.terms
    )
    return Transformed(
        folder,
        folder / files.graph.relative_to(files.folder),
        files.graph,
        main.memory,
        main.nodes_added,
        output.copied,
        output.left_out,
        switched_off,
        tables and folder / tables,
        outcomes,
        main.why_no_ngm,
        source_kind(files) if main.interface.encoded else "prompt",
    )
