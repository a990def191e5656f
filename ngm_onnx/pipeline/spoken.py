"""A corpus as a speech model would write it."""

from contextlib import AbstractContextManager
from itertools import tee

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.retokenize import temporary_index
from ngm_onnx.text.files import Document
from ngm_onnx.text.tokens import tokenize_documents


def as_spoken(index: Index) -> AbstractContextManager[Index]:
    """One space before each word, the first too, and no line breaks: either would give it other tokens."""
    documents, to_name = tee(index.each_document())
    texts = (
        Document(name, "".join(f" {word}" for word in index.tokenizer.decode(ids.tolist()).split()))
        for name, ids in documents
    )
    names = (name for name, _ in to_name)
    return temporary_index(
        zip(names, tokenize_documents(texts, index.tokenizer), strict=True), index.tokenizer_file
    )
