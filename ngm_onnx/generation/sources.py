"""Which stretches of an output stand in the model's corpus, and in which document."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass

from ngm_onnx.corpus.retokenize import temporary_index
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.errors import NgmError
from ngm_onnx.passes.stored_corpus import named_documents

SHORTEST = 6
"""Tokens of a copied stretch, those of the prompt that it continues included."""
_FEWEST_NEW = 2


@dataclass(frozen=True)
class Stretch:
    text: str
    document: str
    """The first that holds it."""
    other_documents: int


class Sources:
    def __init__(self, files: ModelFiles) -> None:
        if not (documents := named_documents(files, files.load())):
            raise NgmError("this model has no corpus, so its text has no sources")
        temporary = ExitStack()
        weakref.finalize(self, temporary.close)
        self._index = temporary.enter_context(temporary_index(documents, files.folder))

    def of(self, prompt: list[int], output: list[int]) -> list[Stretch]:
        """From the end backwards, the longest stretch that the corpus holds each time."""
        ids, found = prompt + output, []
        end = len(ids)
        while end > len(prompt):
            start = end
            while start and self._index.count(ids[start - 1 : end]):
                start -= 1
            if end - start < SHORTEST or end - len(prompt) < min(_FEWEST_NEW, len(output)):
                end -= 1
                continue
            hits = self._index.search(ids[start:end], limit=1)
            text = self._index.decode(ids[max(start, len(prompt)) : end], inside=True)
            found.append(Stretch(text, hits.hits[0].name, hits.documents - 1))
            end = start
        return found[::-1]
