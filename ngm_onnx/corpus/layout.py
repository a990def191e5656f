"""The files of an index, and how token ids are spelled in them. docs/index.md describes the format."""

import dataclasses
import json
import mmap
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ngm_onnx.errors import NgmError, check_format
from ngm_onnx.folders import read_json

VERSION = 1
HEADER = "index.json"
TOKENS = "tokens.bin"
ORDER = "order.bin"
STARTS = "starts.bin"
NAMES = "names.json.gz"
KEYS = "keys-"
"""With a digest, a folder of neighbours' keys that `transform` or `tune` has left here."""
TOKENIZER = "tokenizer.json"
FILES = (TOKENS, ORDER, STARTS, NAMES, TOKENIZER)

MAX_TOKENS = 700_000_000
"""Separators included. At three bytes a token, this keeps every byte offset below 2**31."""
MAX_VOCAB_SIZE = 2**24 - 2
PADDING_BYTES = 192
"""After the tokens, so that a window of this size can be read at any of them."""


@dataclasses.dataclass(frozen=True)
class Header:
    """What an index says about itself."""

    fingerprint: str
    vocab_size: int
    num_tokens: int
    num_documents: int

    def write(self, folder: Path) -> None:
        """Seal a folder that holds all the other files."""
        fields = {"version": VERSION, **dataclasses.asdict(self)}
        (folder / HEADER).write_text(json.dumps({**fields, "crc32": self._checksums(folder)}, indent=1))

    @classmethod
    def read(cls, folder: Path) -> "Header":
        """The header of an index, once every file has matched its checksum."""
        if not (folder / HEADER).is_file():
            raise NgmError(f"{folder} is not an index: it has no {HEADER}; make one with `index build`")
        fields = read_json(folder / HEADER)
        check_format(f"the index {folder}", fields.get("version"), VERSION)
        try:
            header = cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})
            for name, checksum in header._checksums(folder).items():
                if fields["crc32"][name] != checksum:
                    raise ValueError(f"{name} does not match its checksum")
        except (KeyError, TypeError) as error:
            raise NgmError(f"{folder} is damaged ({HEADER} is incomplete); build it again") from error
        except (OSError, ValueError) as error:
            raise NgmError(f"{folder} is damaged ({error}); build it again") from error
        return header

    def _checksums(self, folder: Path) -> dict[str, int]:
        files = {name: zlib.crc32(mapped(folder / name)) for name in FILES}
        return {HEADER: zlib.crc32(json.dumps(dataclasses.astuple(self)).encode()), **files}


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def token_width(vocab_size: int) -> int:
    """Bytes for an id. Two more values are needed: the separator, and one that never occurs."""
    return 2 if vocab_size + 2 <= 2**16 else 3


def spell(ids: ArrayLike, width: int) -> NDArray[np.uint8]:
    """A row of big-endian bytes for each id, so that comparing bytes compares ids."""
    if width == 2:
        return np.ascontiguousarray(ids, ">u2").view(np.uint8).reshape(-1, 2)
    return np.ascontiguousarray(ids, ">u4").view(np.uint8).reshape(-1, 4)[:, 1:]
