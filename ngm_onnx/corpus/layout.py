"""The files of an index, its manifest, and how token ids are spelled. docs/index.md describes the format."""

import dataclasses
import json
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ngm_onnx.errors import NgmError, check_format
from ngm_onnx.folders import read_json

VERSION = 2
KIND = "index"
"""In the folder's marker."""
MANIFEST = "index.json"
TOKENIZER = "tokenizer.json"
SHARDS = "shards"
KEYS = "keys-"
"""With a digest, a folder of neighbours' keys that `transform` or `tune` has left here."""
FORMAT_1_FILES = {
    "text": "tokens.bin",
    "order": "order.bin",
    "starts": "starts.bin",
    "names": "names.json.gz",
}
"""Format 1 is a single shard, with a file for each section."""

SHARD_TOKENS = 16_000_000
"""By default. A place in such a shard fits three bytes."""
MAX_TOKENS = 700_000_000
"""In one shard or one array, separators included."""
MAX_VOCAB_SIZE = 2**24 - 2
PADDING_BYTES = 192
"""After the tokens, so that a window of this size can be read at any of them."""

_SHARD_SUFFIX = ".shard"
_FORMAT_1_FIELDS = ("fingerprint", "vocab_size", "num_tokens", "num_documents")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What an index is. To replace this one file is to change the index."""

    vocab_size: int
    num_tokens: int
    num_documents: int
    crc32: dict[str, int]
    """Of the files that carry no checksums of their own."""
    shards: list[str] = dataclasses.field(default_factory=list)
    """Their names, in reading order."""
    shard_tokens: int = SHARD_TOKENS
    version: int = VERSION
    origin: str | None = None
    """The folder in which documents' relative names start, from the index's own; None if it is not known."""

    def write(self, path: Path) -> None:
        fields = dataclasses.asdict(self)
        path.write_text(json.dumps({**fields, "checksum": _checksum(fields)}, indent=1))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST).is_file():
            makers = "`index build` or `index answers`"
            raise NgmError(f"{folder} is not an index: it has no {MANIFEST}; make one with {makers}")
        fields = read_json(folder / MANIFEST)
        check_format(f"the index {folder}", fields.get("version"), VERSION)
        try:
            if fields["version"] == 1:
                stated, actual = fields["crc32"][MANIFEST], _checksum([fields[k] for k in _FORMAT_1_FIELDS])
                del fields["fingerprint"]
                fields["crc32"] = {
                    name: fields["crc32"][name] for name in (*FORMAT_1_FILES.values(), TOKENIZER)
                }
            else:
                stated, actual = fields.pop("checksum"), _checksum(fields)
            manifest = cls(**fields)
        except (KeyError, TypeError) as error:
            raise damaged(folder / MANIFEST, "it is incomplete") from error
        if stated != actual:
            raise damaged(folder / MANIFEST)
        return manifest

    def incoming_tokenizer(self, folder: Path) -> Path:
        """A new tokenizer waits here until the manifest names it, since two files cannot change at once."""
        return folder / SHARDS / f"tokenizer-{self.crc32[TOKENIZER]:08x}.json"

    def tokenizer_file(self, folder: Path) -> Path:
        """Once it has matched its checksum."""
        for path in (folder / TOKENIZER, self.incoming_tokenizer(folder)):
            if path.is_file() and zlib.crc32(path.read_bytes()) == self.crc32[TOKENIZER]:
                return path
        raise damaged(folder / TOKENIZER, "it is missing, or not the one that the index was opened with")


def _checksum(fields: object) -> int:
    return zlib.crc32(json.dumps(fields).encode())


def damaged(path: Path, cause: str = "it does not match its checksum") -> NgmError:
    return NgmError(f"{path} is damaged ({cause}); build the index again with --force")


def shard_path(folder: Path, name: str) -> Path:
    return folder / SHARDS / (name + _SHARD_SUFFIX)


def shard_files(folder: Path) -> list[Path]:
    """All that are there, whether or not the manifest lists them."""
    return sorted((folder / SHARDS).glob("*" + _SHARD_SUFFIX))


def token_width(vocab_size: int) -> int:
    """Bytes for an id. Two more values are needed: the separator, and one that never occurs."""
    return 2 if vocab_size + 2 <= 2**16 else 3


def place_width(places: int) -> int:
    """Bytes for a row, in a shard of so many tokens and separators."""
    return 3 if places <= 2**24 else 4


def id_type(vocab_size: int) -> type[np.unsignedinteger]:
    """For ids in memory."""
    return np.uint16 if token_width(vocab_size) == 2 else np.uint32


def spell(ids: ArrayLike, width: int) -> NDArray[np.uint8]:
    """A row of big-endian bytes for each id, so that comparing bytes compares ids."""
    if width == 2:
        return np.ascontiguousarray(ids, ">u2").view(np.uint8).reshape(-1, 2)
    return np.ascontiguousarray(ids, ">u4").view(np.uint8).reshape(-1, 4)[:, 1:]
