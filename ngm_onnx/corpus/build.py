"""Building an index, and the steps that adding to one shares with that."""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.jobs import Known, shards_from_files
from ngm_onnx.corpus.matches import Ids
from ngm_onnx.corpus.shard import Shard
from ngm_onnx.corpus.sharding import Batch, Site, batches, build_shard, joined_digest
from ngm_onnx.corpus.store import Store, check_new, creating
from ngm_onnx.corpus.vocabulary import vocab_size_of
from ngm_onnx.corpus.workers import Advance, in_threads
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.text import tokens
from ngm_onnx.text.documents import Reader, as_paths

_MERGED_AT = 8
"""So many shards in a row become one, if they fit in one."""


def build_index(
    paths: StrPath | Iterable[StrPath],
    tokenizer: StrPath,
    output: StrPath,
    *,
    fields: Sequence[str] | None = None,
    verbatim: bool = False,
    force: bool = False,
    skipped: list[str] | None = None,
    shard_tokens: int | None = None,
    cluster: str | None = None,
) -> Index:
    """Index the texts that `read_documents` finds, with the tokenizer of a model, a folder or a Hub id.

    Shards that `output` or an interrupted build has for the same texts are used again. The others are built
    on this machine, or by the workers of the Dask scheduler at `cluster`.
    """
    paths, file = as_paths(paths), tokens.find_tokenizer(tokenizer)
    check_new(Path(output), force, paths)
    reader = Reader(fields, verbatim, [] if skipped is None else skipped)
    with reader.finding(paths) as sources, creating(Path(output), force, paths) as store:
        manifest = replace(_blank_manifest(store, file, shard_tokens), origin=_here_from(Path(output)))
        site = site_of(store, manifest, file)
        shards = shards_from_files(sources, reader, site, tokenizer, cluster)
        publish(store, manifest, site, shards)
    return Index(output)


def build_index_from_ids(
    documents: Iterable[tuple[str, Ids]],
    tokenizer: StrPath,
    output: StrPath,
    *,
    force: bool = False,
    shard_tokens: int | None = None,
) -> Index:
    """Index documents that are already tokenized, each given as its name and its ids."""
    file = tokens.find_tokenizer(tokenizer)
    with creating(Path(output), force, []) as store:
        manifest = _blank_manifest(store, file, shard_tokens)
        site = site_of(store, manifest, file)
        publish(store, manifest, site, shards_from_ids(documents, site))
    return Index(output)


def site_of(store: Store, manifest: layout.Manifest, tokenizer: Path) -> Site:
    site = Site(store.folder, store.scratch, manifest.vocab_size, manifest.shard_tokens)
    site.tokenizer.write_bytes(tokenizer.read_bytes())
    return site


def shards_from_ids(documents: Iterable[tuple[str, Ids]], site: Site) -> list[str]:
    def build(batch: Batch, advance: Advance) -> str:
        name = build_shard(batch, site)
        advance(sum(map(len, batch.documents)))
        return name

    return in_threads(build, batches(((name, ids, None) for name, ids in documents), site), site.shard_tokens)


def publish(store: Store, manifest: layout.Manifest, site: Site, names: list[str]) -> None:
    """Make these shards the index."""
    shards = [Known(name, Shard.open(layout.shard_path(site.folder, name)).facts) for name in names]
    if not (num_tokens := sum(shard.facts.num_tokens for shard in shards)):
        for name in store.unlisted_shards().intersection(names):
            layout.shard_path(site.folder, name).unlink()
        raise NgmError("there is no text to index")
    store.commit(
        replace(
            manifest,
            num_tokens=num_tokens,
            num_documents=sum(shard.facts.num_documents for shard in shards),
            crc32={layout.TOKENIZER: manifest.crc32[layout.TOKENIZER]},
            shards=[name for run in _runs(shards, site.shard_tokens) for name in _merged(run, site)],
            version=layout.VERSION,
        )
    )


def _runs(shards: list[Known], shard_tokens: int) -> Iterator[list[Known]]:
    """Neighbours that would fit in one shard."""
    run: list[Known] = []
    total = 0
    for shard in shards:
        size = shard.facts.num_tokens + shard.facts.num_documents
        if total + size > shard_tokens:
            yield run
            run, total = [], 0
        run.append(shard)
        total += size
    yield run


def _merged(run: list[Known], site: Site) -> list[str]:
    """Every shard costs every query some time, so many small changes must not leave many small shards."""
    if len(run) < _MERGED_AT:
        return [shard.name for shard in run]
    batch = Batch([], [], joined_digest((facts.digest, facts.num_documents) for _, facts in run))
    for shard in run:
        for name, ids in Shard.open(layout.shard_path(site.folder, shard.name)).documents():
            batch.names.append(name)
            batch.documents.append(ids.astype(layout.id_type(site.vocab_size)))
    return [build_shard(batch, site)]


def _here_from(folder: Path) -> str:
    here, there = Path.cwd(), folder.resolve()
    return Path(os.path.relpath(here, there) if here.anchor == there.anchor else here).as_posix()


def _blank_manifest(store: Store, tokenizer: Path, shard_tokens: int | None) -> layout.Manifest:
    """An index that is built again keeps the size of its shards."""
    if shard_tokens is None:
        shard_tokens = earlier.shard_tokens if (earlier := store.manifest()) else layout.SHARD_TOKENS
    if not 1 <= shard_tokens <= layout.MAX_TOKENS:
        raise NgmError(f"--shard-tokens must be from 1 to {layout.MAX_TOKENS:,}, not {shard_tokens:,}")
    checksums = {layout.TOKENIZER: zlib.crc32(tokenizer.read_bytes())}
    return layout.Manifest(vocab_size_of(tokenizer), 0, 0, checksums, [], int(shard_tokens))
