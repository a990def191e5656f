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

Stored = dict[str, ir.TensorProtocol]


def stored_tables(model: ir.Model) -> Stored:
    """Those that are read outside the graph, by name. None is read or mapped yet."""
    values = {name: model.graph.initializers.get(PREFIX + TABLE.format(name)) for name in TableLookup._fields}
    return {name: value.const_value for name, value in values.items() if value and value.const_value}


def lookup_in(tables: Stored) -> TableLookup | None:
    """None if there is no corpus, or one of format 1, whose tables are others."""
    if len(tables) < len(TableLookup._fields):
        return None
    return TableLookup(**{name: table.numpy() for name, table in tables.items()})


def stored_documents(model: ir.Model) -> list[np.ndarray]:
    """Each document's ids; none if the model has no corpus."""
    tokens = stored_tables(model).get("tokens")
    return [] if tokens is None else split_documents(tokens.numpy()[MAX_LENGTH:].astype(np.int32), SEPARATOR)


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
