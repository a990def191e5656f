"""The corpora inside the models that are measured, to keep their text out of a score."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ngm_onnx.corpus.overlap import Overlap
from ngm_onnx.corpus.retokenize import temporary_index
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.folders import StrPath
from ngm_onnx.passes.stored_corpus import stored_documents


@contextmanager
def corpora_in(*models: StrPath | None) -> Iterator[list[Overlap]]:
    with ExitStack() as indexes:
        found = []
        for files in map(ModelFiles.find, filter(None, models)):
            if documents := stored_documents(files.load()):
                index = temporary_index((("", ids) for ids in documents), files.folder)
                found.append(Overlap(indexes.enter_context(index)))
        yield found
