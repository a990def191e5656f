"""From what a caller asks of `transform`, and what the model holds already, to the passes to run."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.retokenize import temporary_index
from ngm_onnx.decoder.config import source_kind
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.corpus import CorpusPass, check_neighbours, scorer
from ngm_onnx.passes.ngm import NgmPass
from ngm_onnx.passes.settings import NgmSettings, checked_strength
from ngm_onnx.passes.stored_corpus import named_documents
from ngm_onnx.passes.terms import TermsPass
from ngm_onnx.pipeline.corpus import open_corpus, pruned, saved_keys
from ngm_onnx.pipeline.recipe import Recipe
from ngm_onnx.pipeline.spoken import as_spoken
from ngm_onnx.text.terms import read_terms

_SPELLING_BYTES = 36  # for each id, in an encoder-decoder's further tables
_ALSO_FOR_TERMS = ("strength", "adjustable")


class Passes(NamedTuple):
    """In the order in which they run: the widest window first, so that the others are cut from it."""

    corpus: CorpusPass | None
    terms: TermsPass | None
    ngm: NgmPass | None


@dataclass
class Request:
    """All that can be checked with no model is checked at once."""

    sources: list[Path]
    fields: Sequence[str] | None
    terms: Path | None
    recipe: Recipe | None
    ngm: bool
    overrides: dict[str, Any]
    """Of NGM's settings, those that were given."""
    options: dict[str, Any]
    """Likewise of the corpus's."""
    device: str
    _listed: list[str] = field(init=False)

    def __post_init__(self) -> None:
        if missing := [path for path in self.sources if not path.exists()]:
            raise NgmError(f"{missing[0]} does not exist")
        if self.overrides and not self.ngm:
            raise NgmError(f"{', '.join(self.overrides)} cannot be set while NGM is left out")
        stray = [name for name in self.options if not (self.terms and name in _ALSO_FOR_TERMS)]
        if not self.sources and (stray := stray + ["field"] * (self.fields is not None)):
            raise NgmError(f"--{stray[0].replace('_', '-')} takes --corpus, even if the model has one")
        if self.recipe and self.recipe.corpus and not self.recipe.corpus.is_off and not self.sources:
            raise NgmError("the recipe has weights for a corpus; give it with --corpus, or remove them")
        self._listed = read_terms(self.terms) if self.terms else []

    @property
    def has_text(self) -> bool:
        """Such a request may be made of a model that has a memory, and can do without NGM."""
        return bool(self.sources or self.terms)

    @property
    def insists_on_ngm(self) -> bool:
        return not self.has_text or bool(self.overrides) or bool(self.recipe and self.recipe.ngm)

    def passes(self, files: ModelFiles, model: ir.Model, output: Path, temporary: ExitStack) -> Passes:
        """What the model has, and is not given anew, is kept."""
        earlier = Memory.of(model) if self.has_text else None
        recipe = self.recipe or (Recipe.of(earlier, exactly=not self.sources) if earlier else Recipe())
        options = _kept_options(earlier, recipe) | self.options
        ngm = corpus = terms = None
        if self.ngm and (recipe.ngm or self.overrides):
            ngm = NgmPass(replace(recipe.ngm or NgmSettings(), **self.overrides))
        if checked_strength(options.get("strength", 1)) == 0 and not options.get("adjustable"):
            return Passes(None, None, ngm)  # the text would add nothing, and so must stay out of the model
        has_corpus = self.sources or (earlier and earlier.corpus)
        if has_corpus and not (recipe.corpus and recipe.corpus.is_off):
            corpus = self._corpus(files, model, recipe, output, temporary, **options)
        if listed := self._listed or (earlier and earlier.terms and earlier.terms["terms"]):
            terms = TermsPass(
                listed, files.folder, **{k: options[k] for k in _ALSO_FOR_TERMS if k in options}
            )
        return Passes(corpus, terms, ngm)

    def _corpus(
        self,
        files: ModelFiles,
        model: ir.Model,
        recipe: Recipe,
        output: Path,
        temporary: ExitStack,
        neighbours: bool = False,
        corpus_size: int | str | None = None,
        **options: Any,
    ) -> CorpusPass:
        has_encoder = bool(Interface.of(model.graph).encoded)
        check_neighbours(recipe.corpus, neighbours, has_encoder)  # before the long work
        options |= {"pruned_to": corpus_size, "hears": has_encoder and source_kind(files) == "audio"}
        if self.sources:
            index = self._new_index(files, options["hears"], temporary)
            if corpus_size is not None:
                plan, per_id = scorer.plan_for(recipe.corpus), _SPELLING_BYTES * has_encoder
                index, options["tables"] = pruned(index, corpus_size, plan, neighbours, temporary, per_id)
        else:
            index = temporary.enter_context(temporary_index(named_documents(files, model), files.folder))
        if not neighbours:
            return CorpusPass(index, recipe.corpus, **options)
        from ngm_onnx.pipeline.keys import keys_of  # it runs the model, and so needs a runtime

        keys = keys_of(files, index, saved_keys(index, self.sources, output, temporary), self.device)
        return CorpusPass(index, recipe.corpus, keys, **options)

    def _new_index(self, files: ModelFiles, hears: bool, temporary: ExitStack) -> Index:
        index = open_corpus(self.sources, files.folder, self.fields, temporary)
        return temporary.enter_context(as_spoken(index)) if hears else index


def _kept_options(earlier: Memory | None, recipe: Recipe) -> dict[str, Any]:
    """What holds unless the caller says otherwise."""
    had = (earlier and (earlier.corpus or earlier.terms)) or {}
    kept = {name: had.get(name) for name in _ALSO_FOR_TERMS} | {"corpus_size": had.get("pruned_to")}
    kept["neighbours"] = recipe.corpus.uses_neighbours if recipe.corpus else had.get("neighbours")
    return {name: value for name, value in kept.items() if value is not None}
