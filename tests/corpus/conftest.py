import random
from pathlib import Path

import pytest

from ngm_onnx import build_index, build_index_from_ids
from ngm_onnx.corpus import jobs


@pytest.fixture
def make(tmp_path, word_tokenizer):
    def make(documents, vocab_size=10, name="index", **options):
        named = [(f"doc {number}", ids) for number, ids in enumerate(documents)]
        return build_index_from_ids(named, word_tokenizer(vocab_size), tmp_path / name, force=True, **options)

    return make


@pytest.fixture
def notes(tmp_path, monkeypatch, word_tokenizer):
    """In the current folder: `notes/` with 24 files of 30 words, and `words 100/` with their tokenizer."""
    monkeypatch.chdir(tmp_path)
    word_tokenizer(100)
    (folder := Path("notes")).mkdir()
    rng = random.Random(0)
    for number in range(24):
        (folder / f"{number:02}.txt").write_text(" ".join(f"w{rng.randrange(10, 50)}" for _ in range(30)))
    return folder


@pytest.fixture
def build(notes):
    """By default three files fill a shard."""

    def build(output="index", paths=notes, shard_tokens=100, **options):
        return build_index(paths, "words 100", output, shard_tokens=shard_tokens, force=True, **options)

    return build


@pytest.fixture
def tokenized(monkeypatch):
    """The names of the documents that builds have tokenized."""
    names, tokenize = [], jobs.tokenize_documents

    def noting(documents, tokenizer):
        return tokenize((names.append(document.name) or document for document in documents), tokenizer)

    monkeypatch.setattr(jobs, "tokenize_documents", noting)
    return names
