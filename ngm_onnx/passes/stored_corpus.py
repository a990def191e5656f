"""Read a corpus back out of the model that holds it. Unlike the pass, this does not wait for onnxscript."""

import hashlib
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.retokenize import split_documents
from ngm_onnx.corpus.table_lookup import TableLookup
from ngm_onnx.corpus.tables import MAX_LENGTH, SEPARATOR
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.memory import PREFIX

TABLE = "corpus/{}"
NAMES_FILE = "ngm_onnx.documents.json"
"""Beside the configs: the names of the corpus's documents. No host needs it."""


def stored_table(model: ir.Model, name: str) -> np.ndarray | None:
    table = model.graph.initializers.get(PREFIX + TABLE.format(name))
    return None if table is None or table.const_value is None else table.const_value.numpy()


def stored_lookup(model: ir.Model) -> TableLookup | None:
    """None if the model has no corpus, or one of format 1, whose tables are others."""
    tables = [table for name in TableLookup._fields if (table := stored_table(model, name)) is not None]
    return TableLookup(*tables) if len(tables) == len(TableLookup._fields) else None


def stored_documents(model: ir.Model) -> list[np.ndarray]:
    """Each document's ids; none if the model has no corpus."""
    tokens = stored_table(model, "tokens")
    return [] if tokens is None else split_documents(tokens[MAX_LENGTH:].astype(np.int32), SEPARATOR)


def named_documents(files: ModelFiles, model: ir.Model) -> list[tuple[str, np.ndarray]]:
    """Under the names in NAMES_FILE, if that is this corpus's, and else under numbers."""
    documents, record = stored_documents(model), files.config(NAMES_FILE)
    names = record.get("documents") if record.get("corpus") == digest(documents) else None
    if not isinstance(names, list) or len(names) != len(documents):
        names = [f"document {number}" for number in range(len(documents))]
    return list(zip(names, documents, strict=True))


def digest(documents: Iterable[np.ndarray]) -> str:
    """Ties NAMES_FILE to the corpus that it was written for."""
    whole = hashlib.sha256()
    for ids in documents:
        if len(ids):
            whole.update(np.append(ids, SEPARATOR).astype("<i4").tobytes())
    return whole.hexdigest()[:16]
