"""One immutable shard: some whole documents, their suffix array, and their names."""

import gzip
import json
import mmap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.sections import Section, mapped, read_sections
from ngm_onnx.corpus.suffixes import Suffixes
from ngm_onnx.corpus.tallies import StoredTallies, Tally

Files = dict[Path, mmap.mmap]


class Facts(NamedTuple):
    """What a shard says of itself."""

    vocab_size: int
    num_tokens: int
    num_documents: int
    first_name: str = ""
    last_name: str = ""
    digest: int | None = None
    """Of the texts that it was made from, if those are known."""


class Shard:
    """Positions count in the shard's own `[S, *document, S, ..., S]`, in reading order."""

    def __init__(self, name: str | None, file: mmap.mmap, sections: dict[str, Section], facts: Facts) -> None:
        """`file` starts with the text. A shard of format 1 has no name."""
        self.name, self.facts, self._file, self._sections = name, facts, file, sections
        width = layout.token_width(facts.vocab_size)
        self.suffixes = Suffixes(file, sections["text"], sections["order"], width, rows_hold_bytes=not name)
        self._tallies = StoredTallies(*(sections[key] for key in StoredTallies._fields)) if name else None

    @classmethod
    def open(cls, path: Path, file: mmap.mmap | None = None) -> "Shard":
        file = mapped(path) if file is None else file
        sections, facts = read_sections(path, file)
        return cls(path.stem, file, sections, Facts(**facts))

    def check(self) -> None:
        """Read all of it."""
        for section in self._sections.values():
            section.read()
        self._leave_memory()

    def stored_tally(self, rows: range) -> Tally | None:
        return self._tallies.get(rows) if self._tallies else None

    def names(self) -> list[str]:
        names: list[str] = json.loads(gzip.decompress(self._sections["names"].read()))
        return names

    def starts(self) -> NDArray[np.int32]:
        """Each document's position, and then the number of positions."""
        return np.frombuffer(self._sections["starts"].read(), "<i4")

    def tokens(self, start: int, stop: int) -> NDArray[np.int32]:
        end = self.suffixes.places
        return self.suffixes.tokens(end - stop, end - start)[::-1].astype(np.int32)

    def all_tokens(self) -> NDArray[np.int32]:
        tokens = self.tokens(0, self.suffixes.places)
        self._leave_memory()
        return tokens

    def documents(self) -> Iterator[tuple[str, NDArray[np.int32]]]:
        """Each one's name and ids."""
        tokens = self.all_tokens()
        for name, (start, end) in zip(self.names(), pairwise(self.starts().tolist()), strict=True):
            yield name, tokens[start : end - 1]

    def positions(self, rows: range) -> NDArray[np.intp]:
        """Where each row's context ends, and its follower stands."""
        return self.suffixes.places - self.suffixes.places_of(rows)

    def _leave_memory(self) -> None:
        """So that a pass over every shard does not add up to the whole index."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._file.madvise(mmap.MADV_DONTNEED)


def map_files(folder: Path, manifest: layout.Manifest) -> Files:
    """Those that hold the shards. Once mapped, they outlast any change to the index."""
    if manifest.version == 1:
        paths = [folder / name for name in layout.FORMAT_1_FILES.values()]
    else:
        paths = [layout.shard_path(folder, name) for name in manifest.shards]
    allow_open_files(len(paths))
    return {path: mapped(path) for path in paths}


def open_shards(folder: Path, manifest: layout.Manifest, files: Files) -> list[Shard]:
    if manifest.version > 1:
        return [
            Shard.open(path, files[path]) for path in (layout.shard_path(folder, n) for n in manifest.shards)
        ]
    sections = {
        key: Section.whole(folder / name, files[folder / name], manifest.crc32[name])
        for key, name in layout.FORMAT_1_FILES.items()
    }
    for key in ("text", "order"):  # any search would check them, and their sizes must be trusted before that
        sections[key].read()
    facts = Facts(manifest.vocab_size, manifest.num_tokens, manifest.num_documents)
    return [Shard(None, files[folder / layout.FORMAT_1_FILES["text"]], sections, facts)]


def allow_open_files(more: int) -> None:
    """Python keeps a descriptor for each mapped file, and the usual soft limit is 256 or 1,024."""
    try:
        import resource
    except ModuleNotFoundError:  # Windows, which has no such limit
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * more  # an index may be open in several versions at once
    if soft != resource.RLIM_INFINITY and wanted > soft:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
