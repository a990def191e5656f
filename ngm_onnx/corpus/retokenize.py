"""An index as a given model's tokenizer would have made it."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise, tee
from pathlib import Path

import numpy as np

from ngm_onnx.corpus.index import Index
from ngm_onnx.folders import StrPath, read_json
from ngm_onnx.text.files import Document
from ngm_onnx.text.tokens import find_tokenizer, load_tokenizer, tokenize_documents

_SPLITTING_RULES = ("added_tokens", "normalizer", "pre_tokenizer", "model")


@contextmanager
def in_ids_of(model: StrPath, index: Index) -> Iterator[Index]:
    """`index` itself, or a temporary one if the model's tokenizer gives its texts other ids.

    Tools that rewrite a tokenizer keep its vocabulary, but may change how it splits digits or spaces.
    """
    index.check_tokenizer(model)
    if _rules(model) == _rules(index.tokenizer_file) or all(
        np.array_equal(stored, again) for _, stored, again in _tokenized_again(index, model)
    ):
        yield index
        return
    with temporary_index(
        ((name, again) for name, _, again in _tokenized_again(index, model)), model
    ) as rebuilt:
        yield rebuilt


def _tokenized_again(index: Index, model: StrPath) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each document's name, its ids, and those that the model's tokenizer gives its text."""
    stored, to_decode = tee(index.each_document())
    decode = partial(index.tokenizer.decode, skip_special_tokens=False)
    texts = (Document(name, decode(ids.tolist())) for name, ids in to_decode)
    for (name, ids), again in zip(stored, tokenize_documents(texts, load_tokenizer(model)), strict=True):
        yield name, ids, again


def split_documents(tokens: np.ndarray, separator: int) -> list[np.ndarray]:
    """The ids between each two separators."""
    return [tokens[start + 1 : end] for start, end in pairwise(np.flatnonzero(tokens == separator))]


@contextmanager
def temporary_index(documents: Iterable[tuple[str, np.ndarray]], tokenizer: StrPath) -> Iterator[Index]:
    from ngm_onnx.corpus.build import build_index_from_ids  # it needs the 'index' extra

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield build_index_from_ids(documents, tokenizer, Path(scratch, "index"))


def _rules(source: StrPath) -> list[object]:
    settings = read_json(find_tokenizer(source))
    return [settings.get(part) for part in _SPLITTING_RULES]
