"""Give an exported ONNX language model an n-gram memory, with no training.

Each name is imported on first use, so that a verb loads only the libraries that it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ngm_onnx.errors import NgmError as NgmError
from ngm_onnx.errors import naming_extras

if TYPE_CHECKING:
    from ngm_onnx.corpus.build import build_index as build_index
    from ngm_onnx.corpus.build import build_index_from_ids as build_index_from_ids
    from ngm_onnx.corpus.index import Index as Index
    from ngm_onnx.decoder.export import export as export
    from ngm_onnx.decoder.summary import inspect as inspect
    from ngm_onnx.generation.loop import Generator as Generator
    from ngm_onnx.generation.loop import generate as generate
    from ngm_onnx.measure.bench.compare import bench as bench
    from ngm_onnx.measure.bench.figure import draw_latency as draw_latency
    from ngm_onnx.measure.eval.perplexity import evaluate as evaluate
    from ngm_onnx.measure.eval.tasks import evaluate_tasks as evaluate_tasks
    from ngm_onnx.measure.inspect.alignment import alignment as alignment
    from ngm_onnx.measure.inspect.pictures import draw_alignment as draw_alignment
    from ngm_onnx.measure.tune.tuning import tune as tune
    from ngm_onnx.measure.verify.check import verify as verify
    from ngm_onnx.passes.corpus import CorpusPass as CorpusPass
    from ngm_onnx.passes.ngm import NgmPass as NgmPass
    from ngm_onnx.passes.settings import CorpusWeights as CorpusWeights
    from ngm_onnx.passes.settings import NgmSettings as NgmSettings
    from ngm_onnx.passes.splice import Splice as Splice
    from ngm_onnx.passes.splice import SplicePass as SplicePass
    from ngm_onnx.pipeline.recipe import Recipe as Recipe
    from ngm_onnx.pipeline.transform import transform as transform
    from ngm_onnx.runtime.runner import Runner as Runner
    from ngm_onnx.text.documents import read_documents as read_documents

_MODULE_OF: dict[str, str] = {
    "export": "decoder.export",
    "inspect": "decoder.summary",
    "transform": "pipeline.transform",
    "NgmPass": "passes.ngm",
    "NgmSettings": "passes.settings",
    "Recipe": "pipeline.recipe",
    "Splice": "passes.splice",
    "SplicePass": "passes.splice",
    "verify": "measure.verify.check",
    "bench": "measure.bench.compare",
    "draw_latency": "measure.bench.figure",
    "Runner": "runtime.runner",
    "Generator": "generation.loop",
    "generate": "generation.loop",
    "evaluate": "measure.eval.perplexity",
    "evaluate_tasks": "measure.eval.tasks",
    "tune": "measure.tune.tuning",
    "alignment": "measure.inspect.alignment",
    "draw_alignment": "measure.inspect.pictures",
    "CorpusPass": "passes.corpus",
    "CorpusWeights": "passes.settings",
    "Index": "corpus.index",
    "build_index": "corpus.build",
    "build_index_from_ids": "corpus.build",
    "read_documents": "text.documents",
}

__all__ = ["NgmError", *_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with naming_extras():
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
