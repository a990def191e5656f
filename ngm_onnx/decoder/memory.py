"""The traces that a transform leaves in a model: its record, and its names."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from ngm_onnx.errors import NgmError, check_format

FORMAT = 3
"""It added `terms`."""
METADATA_KEY = "ngm_onnx"

PREFIX = "ngm_onnx/"
"""Starts the name of each node and inner value that we add."""
STRENGTH = "ngm_onnx.strength"
"""The initializer that scales the corpus memory and the terms. It may be an input as well."""
SEPARATOR = 2**24
"""Between the documents of a corpus in a model."""


@dataclass
class Memory:
    """What was added to a model. Stored as JSON in its `metadata_props`."""

    num_layers: int
    """The true count; the configs state this plus `history_layers`."""
    history_layers: int = 0
    ngm: dict[str, Any] | None = None
    corpus: dict[str, Any] | None = None
    passes: list[str] = field(default_factory=list)
    """The class names of the user's own passes."""
    format: int = FORMAT
    terms: dict[str, Any] | None = None

    @property
    def has_text(self) -> bool:
        return bool(self.corpus or self.terms)

    def store(self, model: ir.Model) -> None:
        model.metadata_props[METADATA_KEY] = json.dumps(asdict(self))

    @classmethod
    def of(cls, model: ir.Model) -> "Memory | None":
        if METADATA_KEY not in model.metadata_props:
            return None
        try:
            stored = json.loads(model.metadata_props[METADATA_KEY])
            check_format("the model's memory", stored["format"], FORMAT)
            return cls(**stored)
        except (KeyError, TypeError, ValueError) as error:
            raise NgmError(f"the model's {METADATA_KEY} metadata is damaged: {error!r}") from error


def has_memory(model: ir.Model) -> bool:
    """Other tools drop metadata, so the names count too."""
    return METADATA_KEY in model.metadata_props or any(map(is_ours, model.graph.all_nodes()))


def is_ours(node: ir.Node | None) -> bool:
    return node is not None and str(node.name).startswith(PREFIX)
