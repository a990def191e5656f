"""From tokenized documents to shards: cut them into batches, and build each batch with one pure function."""

import gzip
import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.matches import Ids
from ngm_onnx.corpus.sections import write_sections
from ngm_onnx.corpus.shard import Facts, Shard
from ngm_onnx.corpus.sorting import sort_suffixes
from ngm_onnx.corpus.tallies import tally_sections
from ngm_onnx.errors import NgmError

_DIGEST_PRIME = 2**127 - 1
_DIGEST_BASE = 0x3C6EF372FE94F82BA54FF53A5F1D36F1
_NAME_DIGITS = 32


class Site(NamedTuple):
    """Where shards are built, and to what measure."""

    folder: Path
    """The index's."""
    scratch: Path
    """For unfinished files. The next writer deletes it, so a worker that outlives its build adds nothing."""
    vocab_size: int
    shard_tokens: int

    @property
    def tokenizer(self) -> Path:
        return self.scratch / layout.TOKENIZER


class Batch(NamedTuple):
    """The documents of one shard."""

    names: list[str]
    documents: list[np.ndarray]
    digest: int | None = None


def joined_digest(parts: Iterable[tuple[int | None, int]]) -> int | None:
    """Of texts in a row, from each part's digest and number of documents. Any grouping gives the same."""
    whole = 0
    for digest, documents in parts:
        if digest is None:
            return None
        whole = (whole * pow(_DIGEST_BASE, documents, _DIGEST_PRIME) + digest) % _DIGEST_PRIME
    return whole


def batches(documents: Iterable[tuple[str, Ids, int | None]], site: Site) -> Iterator[Batch]:
    """From names, ids and digests. A document is never cut: one that is too long gets a shard to itself."""
    names: list[str] = []
    arrays: list[np.ndarray] = []
    digests: list[tuple[int | None, int]] = []
    size = 0
    for name, document, digest in documents:
        ids = _checked_ids(name, document, site.vocab_size)
        if names and size + len(ids) + 1 > site.shard_tokens:
            yield Batch(names, arrays, joined_digest(digests))
            names, arrays, digests, size = [], [], [], 0
        names.append(name)
        arrays.append(ids)
        digests.append((digest, 1))
        size += len(ids) + 1
    if names:
        yield Batch(names, arrays, joined_digest(digests))


def _checked_ids(name: str, document: Ids, vocab_size: int) -> np.ndarray:
    ids = np.asarray(document)
    if len(ids) and (ids.max() >= vocab_size or (ids.dtype.kind != "u" and ids.min() < 0)):
        raise NgmError(f"{name} holds an id outside the tokenizer's range, 0 to {vocab_size - 1}")
    if len(ids) + 2 > layout.MAX_TOKENS:
        raise NgmError(
            f"a document holds at most {layout.MAX_TOKENS:,} tokens, and {name} has more; split it"
        )
    return ids.astype(layout.id_type(vocab_size))


def build_shard(batch: Batch, site: Site) -> str:
    """Returns the shard's name, a hash of its content.

    The same batch gives the same bytes, which appear whole or not at all. So it may run anywhere, twice.
    """
    starts = np.cumsum([1, *(len(ids) + 1 for ids in batch.documents)]).astype("<i4")
    separator = np.array([site.vocab_size], layout.id_type(site.vocab_size))
    text = np.concatenate(
        [separator, *(part for ids in batch.documents[::-1] for part in (ids[::-1], separator))]
    )
    count = len(batch.names)
    facts = Facts(
        site.vocab_size, len(text) - count - 1, count, batch.names[0], batch.names[-1], batch.digest
    )
    names = json.dumps(batch.names).encode()
    content = hashlib.sha256(json.dumps(facts).encode() + names)
    content.update(text.data)
    name = content.hexdigest()[:_NAME_DIGITS]
    if is_sound(path := layout.shard_path(site.folder, name)):
        return name
    order = sort_suffixes(text)
    order = order[order > 0]  # place 0 is the last separator: the context of no position
    sections = {
        "text": layout.spell(text, layout.token_width(site.vocab_size)).tobytes()
        + bytes(layout.PADDING_BYTES),
        "order": _packed(order, layout.place_width(len(text))),
        "starts": starts,
        "names": gzip.compress(names, 1, mtime=0),
        **tally_sections(text, order, site.vocab_size),
    }
    with (unfinished := site.scratch / uuid.uuid4().hex).open("wb") as stream:
        write_sections(stream, name, sections, facts._asdict())
    unfinished.replace(path)
    return name


def _packed(order: np.ndarray, width: int) -> np.ndarray:
    """Little-endian numbers of `width` bytes, and zeros after them so that the last can be read as four."""
    packed = np.zeros(len(order) * width + 4 - width, np.uint8)
    source = order.astype("<i4", copy=False).view(np.uint8)
    for byte in range(width):
        packed[byte : len(order) * width : width] = source[byte::4]
    return packed


def is_sound(path: Path) -> bool:
    """Whether a shard is there, with every byte as it was written."""
    try:
        Shard.open(path).check()
    except NgmError:
        return False
    return True
