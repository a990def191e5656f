"""Which stretches of an output stand in the model's corpus, and in which document."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass

from ngm_onnx.corpus.retokenize import temporary_index
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.corpus.stored import NAMES_FILE, digest, stored_documents

SHORTEST = 6
"""Tokens of a copied stretch, those of the prompt that it continues included."""


@dataclass(frozen=True)
class Stretch:
    text: str
    document: str
    """The first that holds it."""
    other_documents: int


class Sources:
    def __init__(self, files: ModelFiles) -> None:
        if not (documents := stored_documents(files.load())):
            raise NgmError("this model has no corpus, so its text has no sources")
        record = files.config(NAMES_FILE)
        names = record.get("documents") if record.get("corpus") == digest(documents) else None
        if not isinstance(names, list) or len(names) != len(documents):
            names = [f"document {number}" for number in range(len(documents))]
        temporary = ExitStack()
        weakref.finalize(self, temporary.close)
        self._index = temporary.enter_context(
            temporary_index(zip(names, documents, strict=True), files.folder)
        )

    def of(self, prompt: list[int], output: list[int]) -> list[Stretch]:
        """From the end backwards, the longest stretch that the corpus holds each time."""
        ids, found = prompt + output, []
        end = len(ids)
        while end > len(prompt):
            start = end
            while start and self._index.count(ids[start - 1 : end]):
                start -= 1
            if end - start < SHORTEST:
                end -= 1
                continue
            hits = self._index.search(ids[start:end], limit=1)
            text = self._index.decode(ids[max(start, len(prompt)) : end], inside=True)
            found.append(Stretch(text, hits.hits[0].name, hits.documents - 1))
            end = start
        return found[::-1]
