"""How many ids a tokenizer has. To parse all of its file would take longer than to index a million tokens."""

import codecs
from pathlib import Path
from typing import Any

import msgspec

from ngm_onnx.corpus import layout
from ngm_onnx.errors import NgmError, refusing


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[Any]
    """A Unigram model lists its tokens in the order of their ids."""


class _AddedToken(msgspec.Struct):
    id: int


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] | None = None


def vocab_size_of(file: Path) -> int:
    """The highest id in a tokenizer.json, plus one."""
    with refusing(f"{file} holds no tokenizer's vocabulary"):
        tokenizer = msgspec.json.decode(file.read_bytes().removeprefix(codecs.BOM_UTF8), type=_Tokenizer)
    vocab = tokenizer.model.vocab
    highest = len(vocab) - 1 if isinstance(vocab, list) else max(vocab.values(), default=0)
    size = max(0, highest, *(token.id for token in tokenizer.added_tokens or ())) + 1
    if size > layout.MAX_VOCAB_SIZE:
        raise NgmError(f"{file} has {size:,} ids; an index takes at most {layout.MAX_VOCAB_SIZE:,}")
    return size
