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
    from ngm_onnx.corpus.texts import read_documents as read_documents

_MODULE_OF: dict[str, str] = {
    "Index": "corpus.index",
    "build_index": "corpus.build",
    "build_index_from_ids": "corpus.build",
    "read_documents": "corpus.texts",
}

__all__ = ["NgmError", *_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with naming_extras():
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
