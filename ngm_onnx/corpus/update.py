"""Adding documents to an index and removing them. Only the shards that held one are built again."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.build import publish, shards_from_ids, site_of
from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.jobs import shards_from_files
from ngm_onnx.corpus.shard import Shard
from ngm_onnx.corpus.sharding import Site
from ngm_onnx.corpus.store import existing
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath, check_not_source
from ngm_onnx.text.documents import Reader, as_paths
from ngm_onnx.text.files import file_of


class Change(NamedTuple):
    """The index as it is now, and how many documents came and went."""

    updated: Index
    added: int
    removed: int


def add_to_index(
    index: StrPath,
    paths: StrPath | Iterable[StrPath],
    *,
    fields: Sequence[str] | None = None,
    verbatim: bool = False,
    skipped: list[str] | None = None,
    tokenizer: StrPath | None = None,
    cluster: str | None = None,
) -> Change:
    """Put texts at the end of an index. A file that is in it already loses its earlier documents.

    `tokenizer` is needed only for conversations, which go through that model's chat template.
    """
    paths, reader = as_paths(paths), Reader(fields, verbatim, [] if skipped is None else skipped)
    check_not_source(Path(index), paths)
    origin = _origin(before := Index(index))
    if origin != Path.cwd() or before.manifest.origin is None:  # a relative name might mean another file
        paths = [path.absolute() for path in paths]
    with reader.finding(paths) as sources, existing(Path(index)) as store:
        old = Index(index)
        if tokenizer is not None:
            old.check_tokenizer(tokenizer)
        again = _Names((str(source.path) for source in sources), Path.cwd(), origin)
        if old.manifest.origin is None:
            _check_no_namesake(old, again)
        site = site_of(store, old.manifest, old.tokenizer_file)
        new = shards_from_files(sources, reader, site, tokenizer, cluster)
        added = sum(Shard.open(layout.shard_path(site.folder, name)).facts.num_documents for name in new)
        if not added:
            raise NgmError("there is no text to add")
        kept, removed = _without(old, again.cover, site)
        publish(store, old.manifest, site, kept + new)
        return Change(Index(index), added, removed)


def remove_from_index(index: StrPath, names: StrPath | Iterable[StrPath]) -> Change:
    """Take out documents by their names, or all those of a file or a folder, which need no longer exist."""
    wanted = [os.fspath(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]
    with existing(Path(index)) as store:
        old = Index(index)
        chosen = _as_listed_unless_here(old, wanted)
        store.tidy(old.manifest)  # a removal that was killed may have left the text, though not its name
        tokens_left = sum(entry.num_tokens for entry in old.entries() if not chosen.cover(entry.name))
        if unknown := chosen.unused():
            raise NgmError(f"{index} has no document, file or folder {unknown[0]!r}; `index list` names them")
        if not tokens_left:
            raise NgmError(f"that would leave no text in {index}; delete the folder instead")
        site = site_of(store, old.manifest, old.tokenizer_file)
        kept, removed = _without(old, chosen.cover, site)
        publish(store, old.manifest, site, kept)
        return Change(Index(index), 0, removed)


def _origin(index: Index) -> Path:
    """Where its relative names start. If it does not say, the current folder is the best guess."""
    origin = index.manifest.origin
    return Path.cwd() if origin is None else Path(os.path.normpath(index.path.resolve() / origin))


def _check_no_namesake(index: Index, added: "_Names") -> None:
    for entry in index.entries():
        if added.cover(entry.name) and not Path(entry.name).is_absolute():
            raise NgmError(
                f"{index.path} holds a {file_of(entry.name)}, and does not record from which folder; "
                "if it is this file, `index remove` it first, and if not, add it from another folder"
            )


def _as_listed_unless_here(index: Index, names: list[str]) -> "_Names":
    """A name is a path from the current folder if the index holds that, and otherwise as `list` shows it."""
    origin = _origin(index)
    if origin != Path.cwd():
        here = _Names(names, Path.cwd(), origin)
        for entry in index.entries():
            here.cover(entry.name)
        as_listed = set(here.unused())
        names = [name if name in as_listed else os.fspath(Path(name).absolute()) for name in names]
    return _Names(names, origin, origin)


def _without(index: Index, goes: Callable[[str], bool], site: Site) -> tuple[list[str], int]:
    """The shards of the other documents, and how many went. A shard of format 1 is always built again."""
    kept, removed = [], 0
    for shard in index.shards:
        going = sum(map(goes, shard.names()))
        if shard.name and not going:
            kept.append(shard.name)
        else:
            kept += shards_from_ids(((name, ids) for name, ids in shard.documents() if not goes(name)), site)
        removed += going
    return kept, removed


class _Names:
    """Names of documents, files or folders. They start in `start`, and the index's own in `origin`."""

    def __init__(self, names: Iterable[str], start: Path, origin: Path) -> None:
        self._origin = os.fspath(origin)
        self._by_path = {_absolute(name, os.fspath(start)): name for name in names}
        self._used: set[str] = set()
        self._holding = functools.lru_cache(maxsize=1)(self._paths_that_hold)  # a file's records lie together

    def cover(self, document: str) -> bool:
        path = _absolute(document, self._origin)
        found = self._holding(file_of(path)) | ({path} & self._by_path.keys())
        self._used |= found
        return bool(found)

    def unused(self) -> list[str]:
        """Those that have covered no document so far."""
        return [name for path, name in self._by_path.items() if path not in self._used]

    def _paths_that_hold(self, file: str) -> set[str]:
        return {path for path in (file, *map(str, Path(file).parents)) if path in self._by_path}


def _absolute(name: str, start: str) -> str:
    return name and os.path.normpath(os.path.join(start, name))  # noqa: PTH118  (far quicker)
