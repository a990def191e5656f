"""Tokenizers: finding one, telling two apart, and running one over documents of any size."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ngm_onnx.errors import NgmError, first_line, refusing
from ngm_onnx.folders import StrPath, read_json
from ngm_onnx.hub import could_be_hub_id
from ngm_onnx.text.conversion import missing_tokenizer, target_tokenizer
from ngm_onnx.text.files import Document

Tokenizer: TypeAlias = Any
"""A `tokenizers.Tokenizer` or, from tokenizers 1.0 on, a `CompiledTokenizer`. Both encode and decode."""

FILE_NAME = "tokenizer.json"
MAX_UNBROKEN_CHARACTERS = 8_000_000

_PIECE_CHARACTERS = 16_000
_BATCH_CHARACTERS = 1_000_000
_BATCH_PIECES = 10_000
_LEAD_CHARACTERS = 128
_WORD_END = re.compile(r"\w\W")


def find_tokenizer(source: StrPath) -> Path:
    """The tokenizer.json of a folder, of a model file, or of a Hub id, which is downloaded."""
    path = Path(source)
    if path.is_file() and path.suffix.lower() == ".json":
        return path
    if path.exists():
        folder = (path if path.is_dir() else path.parent).absolute()
        for place in (folder, folder.parent) if folder.name == "onnx" else (folder,):
            if (found := target_tokenizer(place) or place / FILE_NAME).is_file():
                return found
        raise missing_tokenizer(place)
    if not could_be_hub_id(source):
        raise NgmError(f"no such file or folder: {source}")
    from huggingface_hub import hf_hub_download

    with refusing(f"{source} is no file or folder, and the Hub gave no {FILE_NAME} for it"):
        return Path(hf_hub_download(str(source), FILE_NAME))


def load_tokenizer(source: StrPath) -> Tokenizer:
    """The tokenizer that `find_tokenizer` finds, with truncation and padding off."""
    import tokenizers

    file = find_tokenizer(source)
    settings = json.dumps({**read_json(file), "truncation": None, "padding": None})
    with refusing(f"cannot load the tokenizer {file}"):
        tokenizer: Tokenizer = tokenizers.Tokenizer.from_str(settings)
        return tokenizer.compile() if hasattr(tokenizers, "CompiledTokenizer") else tokenizer


def vocabulary(file: StrPath) -> dict[int, str]:
    """What each id of a tokenizer.json stands for, added tokens included."""
    settings = read_json(Path(file))
    try:
        vocab = settings["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram: pairs of a token and its score
            vocab = {id_: token for id_, (token, _) in enumerate(vocab)}
        else:
            vocab = {int(id_): token for token, id_ in vocab.items()}
        return vocab | {int(added["id"]): added["content"] for added in settings.get("added_tokens") or ()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise NgmError(f"{file} holds no tokenizer's vocabulary") from error


def fingerprint(file: StrPath) -> str:
    """A hash of what the ids mean. It ignores all that changes when a library saves a tokenizer again."""
    return hashlib.sha256(json.dumps(sorted(vocabulary(file).items())).encode()).hexdigest()


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """A short text's ids, with no special tokens added."""
    try:
        return tokenizer.encode(text, add_special_tokens=False).ids
    except Exception as error:
        raise NgmError(f"cannot tokenize {text[:40]!r}: {first_line(error)}") from error


def tokenize_documents(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[NDArray[np.int32]]:
    """Each document's ids, in order, with no special tokens added. Uses every core and little memory."""
    encode_batch = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)  # one method from 1.0 on
    parts = []
    for batch in _batches(piece for document in documents for piece in _pieces(document, tokenizer)):
        with refusing("cannot tokenize the texts"):
            encodings = encode_batch([piece.text for piece in batch], add_special_tokens=False)
        for piece, encoding in zip(batch, encodings, strict=True):
            parts.append(np.array(encoding.ids, np.int32)[piece.lead_tokens :])
            if piece.last:
                ids, parts = np.concatenate(parts), []
                yield ids


class _Piece(NamedTuple):
    text: str
    lead_tokens: int
    last: bool


def _pieces(document: Document, tokenizer: Tokenizer) -> Iterator[_Piece]:
    """Cut a text where its tokens do not change.

    A cut lies at a word's end, and only where the tokenizer gives the text before it the same ids with
    and without the text after it. Each piece repeats that lead, whose ids are then dropped, because some
    tokenizers treat the start of a text differently.
    """
    text = document.text
    start, lead_tokens, look_from = 0, 0, _PIECE_CHARACTERS
    while word_end := _WORD_END.search(text, look_from, start + MAX_UNBROKEN_CHARACTERS):
        cut = word_end.start() + 1
        lead_start, look_from = cut - _LEAD_CHARACTERS, cut + _LEAD_CHARACTERS
        lead = encode(tokenizer, text[lead_start:cut])
        if encode(tokenizer, text[lead_start:look_from])[: len(lead)] == lead:
            yield _Piece(text[start:cut], lead_tokens, last=False)
            start, lead_tokens, look_from = lead_start, len(lead), cut + _PIECE_CHARACTERS
    if len(text) - start > MAX_UNBROKEN_CHARACTERS:
        raise NgmError(
            f"{document.name} runs for over {MAX_UNBROKEN_CHARACTERS:,} characters with no word's end"
        )
    yield _Piece(text[start:], lead_tokens, last=True)


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
