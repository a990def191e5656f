"""A shard's file: sections of bytes, in which each block is checked the first time that it is relied on."""

import json
import mmap
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ngm_onnx.corpus.layout import damaged

_BLOCK_BITS = 12
_ONE_BLOCK = 48  # bits
_ALIGNMENT = 8
_TRAILER = struct.Struct("<II")  # the footer's size and checksum


class Section:
    """`data` may be read freely. An answer that rests on some of it needs `check` first."""

    def __init__(self, path: Path, data: memoryview, checksums: Sequence[int], seed: int, bits: int) -> None:
        self.data = data
        self._path, self._checksums, self._seed, self._bits = path, checksums, seed, bits
        self._checked = bytearray(len(checksums))
        self.unchecked = len(checksums)
        """How many blocks are left."""

    @classmethod
    def whole(cls, path: Path, file: mmap.mmap, checksum: int) -> "Section":
        """A file with one checksum for all of it."""
        return cls(path, memoryview(file), [checksum], 0, _ONE_BLOCK)

    def read(self, start: int = 0, stop: int | None = None) -> memoryview:
        self.check(start, len(self.data) if stop is None else stop)
        return self.data[start:stop]

    def check(self, start: int, stop: int) -> None:
        block, end = start >> self._bits, (stop - 1 >> self._bits) + 1
        while (block := self._checked.find(0, block, end)) >= 0:
            self._check_block(block)

    def check_each(self, starts: np.ndarray, size: int) -> None:
        """Many stretches, none longer than a block."""
        checked = np.frombuffer(self._checked, bool)
        for edge in (starts, starts + (size - 1)):
            blocks = np.minimum(edge >> self._bits, len(checked) - 1)
            for block in set(blocks[~checked[blocks]].tolist()):
                self._check_block(block)

    def _check_block(self, block: int) -> None:
        data = self.data[block << self._bits : block + 1 << self._bits]
        if zlib.crc32(data, self._seed) != self._checksums[block]:
            raise damaged(self._path)
        self._checked[block] = True
        self.unchecked = self.unchecked - 1 or self._checked.count(0)  # two threads may count one block twice


def mapped(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError as error:
        raise damaged(path, "it is missing") from error
    except ValueError as error:
        raise damaged(path, "it is empty") from error


def write_sections(stream: BinaryIO, name: str, sections: Mapping[str, Any], facts: dict[str, Any]) -> None:
    """The name seeds every checksum, so that no part of another shard can pass for one of this."""
    seed, sizes, block = zlib.crc32(name.encode()), {}, 1 << _BLOCK_BITS
    for key, content in sections.items():
        data = np.frombuffer(content, np.uint8).data
        checksums = [zlib.crc32(data[at : at + block], seed) for at in range(0, len(data), block)]
        for part in (data, np.array(checksums, "<u4").tobytes()):
            stream.writelines([part, bytes(-len(part) % _ALIGNMENT)])
        sizes[key] = len(data)
    footer = json.dumps({"sections": sizes, **facts}).encode()
    stream.writelines([footer, _TRAILER.pack(len(footer), zlib.crc32(footer, seed))])


def read_sections(path: Path, file: mmap.mmap) -> tuple[dict[str, Section], dict[str, Any]]:
    """The sections and the facts that `write_sections` was given."""
    seed, whole = zlib.crc32(path.stem.encode()), memoryview(file)
    size, checksum = _TRAILER.unpack(file[-_TRAILER.size :].rjust(_TRAILER.size))
    footer = file[-_TRAILER.size - size : -_TRAILER.size]
    if not footer or zlib.crc32(footer, seed) != checksum:
        raise damaged(path)
    facts, parts, at = json.loads(footer), {}, 0
    for key, data_size in facts.pop("sections").items():
        checksums_at = at + _aligned(data_size)
        checksums_size = 4 * -(-data_size >> _BLOCK_BITS)
        parts[key] = whole[at : at + data_size], whole[checksums_at : checksums_at + checksums_size]
        at = checksums_at + _aligned(checksums_size)
    if at + size + _TRAILER.size != len(file):
        raise damaged(path, "its size has changed")
    sections = {
        key: Section(path, data, sums.cast("I"), seed, _BLOCK_BITS) for key, (data, sums) in parts.items()
    }
    return sections, facts


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
