"""From files to shards. A job reads a run of files, and tokenizes only texts that no shard holds already."""

import functools
import hashlib
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, NoReturn, cast

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.matches import Ids
from ngm_onnx.corpus.shard import Facts, Shard
from ngm_onnx.corpus.sharding import Site, batches, build_shard, is_sound, joined_digest
from ngm_onnx.corpus.workers import Advance, in_threads, on_cluster
from ngm_onnx.errors import NgmError, naming_extras
from ngm_onnx.folders import StrPath
from ngm_onnx.text.documents import Reader
from ngm_onnx.text.files import Document, file_of
from ngm_onnx.text.skips import Skip
from ngm_onnx.text.template import conversation_renderer
from ngm_onnx.text.tokens import load_tokenizer, tokenize_documents
from ngm_onnx.text.walk import Source

_JOB_BYTES_A_TOKEN = 8
"""A job's files have so many bytes for each token of a shard: about two shards of English."""

_load_tokenizer_once = functools.lru_cache(maxsize=1)(load_tokenizer)  # each build has a path of its own


class Known(NamedTuple):
    """A shard of the index, or one that an interrupted build finished."""

    name: str
    facts: Facts


@dataclass(frozen=True)
class Job:
    site: Site
    fields: Sequence[str] | None
    verbatim: bool
    template: StrPath | None
    """The model whose chat template renders conversations."""
    salt: bytes
    """All but the texts that decides what a shard holds."""
    sources: Sequence[Source] = ()
    known: Sequence[Known] = ()
    base: Path = Path()
    """What relative paths start from."""


class Done(NamedTuple):
    shards: list[str]
    skips: list[str]
    field_was_read: bool


def shards_from_files(
    sources: list[Source],
    reader: Reader,
    site: Site,
    template: StrPath | None,
    cluster: str | None,
) -> list[str]:
    """Their names, in reading order. `reader` gives the options, and is told what was left out."""
    salt = hashlib.sha256(site.tokenizer.read_bytes() + b"%d" % site.shard_tokens).digest()
    job = Job(site, reader.fields, reader.verbatim, template, salt)
    known = _known_shards(site.folder)
    if cluster is None:
        results = in_threads(run, _plan(job, sources, known), site.shard_tokens)
    else:
        if template is not None and Path(template).exists():
            job = replace(job, template=Path(template).absolute())
        results = on_cluster(run, _plan(replace(job, base=Path.cwd()), sources, known), cluster)
    for done in results:
        reader.skips += done.skips
        reader.field_was_read |= done.field_was_read
    reader.check_field_was_read()
    return [name for done in results for name in done.shards]


def _known_shards(folder: Path) -> list[Known]:
    known = []
    for path in layout.shard_files(folder):
        with suppress(NgmError):  # a damaged one is built again
            known.append(Known(path.stem, Shard.open(path).facts))
    return known


def _plan(job: Job, sources: list[Source], known: Sequence[Known]) -> list[Job]:
    """Runs of files of about the same size. None ends inside a known shard, which would then be lost."""
    number_of = {str(source.path): number for number, source in enumerate(sources)}
    starting_in: dict[int, list[Known]] = {}
    reach: dict[int, int] = {}
    for shard in known:
        ends = (shard.facts.first_name, shard.facts.last_name)
        first, last = (number_of.get(name, number_of.get(file_of(name), -1)) for name in ends)
        starting_in.setdefault(first, []).append(shard)
        reach[first] = max(reach.get(first, 0), last)
    jobs, start, size, earliest_end = [], 0, 0, 0
    for number, source in enumerate(sources):
        size += source.path.stat().st_size
        earliest_end = max(earliest_end, reach.get(number, 0))
        is_full = size >= _JOB_BYTES_A_TOKEN * job.site.shard_tokens and number >= earliest_end
        if is_full or number == len(sources) - 1:
            own = [shard for at in range(start, number + 1) for shard in starting_in.get(at, ())]
            jobs.append(replace(job, sources=sources[start : number + 1], known=own))
            start, size = number + 1, 0
    return jobs


def run(job: Job, advance: Advance = lambda tokens: None) -> Done:
    """This is what a worker is sent. Running it again does no harm."""
    for path in (job.site.scratch, *(job.base / source.path for source in job.sources)):
        if not path.exists():
            raise NgmError(f"{path} is gone, or is not on storage that every worker has under this path")
    render = _refuse_conversation if job.template is None else conversation_renderer(job.template)
    reader, shards = Reader(job.fields, job.verbatim, render=render), list[str]()
    with naming_extras():
        parts = _using_known_shards(_read(job, reader), job, advance)
        for is_known, some in itertools.groupby(parts, lambda part: isinstance(part, Known)):
            if is_known:
                shards += [part.name for part in some]
            else:
                shards += _build(cast(Iterable[_Text], some), job.site, advance)
    return Done(shards, reader.skips, reader.field_was_read)


class _Text(NamedTuple):
    name: str
    text: str
    digest: int


def _read(job: Job, reader: Reader) -> Iterator[_Text]:
    """Names and remarks are the same whatever a worker's current folder is."""
    for source in job.sources:
        path, told = job.base / source.path, len(reader.skips)
        spellings = os.fspath(path), os.fspath(source.path)
        for document in reader.read(source._replace(path=path)):
            name = document.name.replace(*spellings, 1)
            content = job.salt + f"{name}\0{document.text}".encode(errors="surrogatepass")
            yield _Text(name, document.text, int.from_bytes(hashlib.sha256(content).digest()))
        skips = cast(list[Skip], reader.skips[told:])
        reader.skips[told:] = [Skip(skip.replace(*spellings), skip.reason) for skip in skips]


def _using_known_shards(texts: Iterator[_Text], job: Job, advance: Advance) -> Iterator[_Text | Known]:
    """The texts, with a known shard in place of each run of them that it holds."""
    starting_with: dict[str, list[Known]] = {}
    for shard in sorted(job.known, key=lambda shard: -shard.facts.num_documents):
        starting_with.setdefault(shard.facts.first_name, []).append(shard)
    ahead: deque[_Text] = deque()

    def peek(count: int) -> list[_Text]:
        ahead.extend(itertools.islice(texts, max(count - len(ahead), 0)))
        return list(itertools.islice(ahead, count))

    def comes_next(shard: Known) -> bool:
        digest = joined_digest((text.digest, 1) for text in peek(shard.facts.num_documents))
        return digest == shard.facts.digest and is_sound(layout.shard_path(job.site.folder, shard.name))

    while peek(1):
        if found := next(filter(comes_next, starting_with.get(ahead[0].name, ())), None):
            for _ in range(found.facts.num_documents):
                ahead.popleft()
            advance(found.facts.num_tokens)
            yield found
        else:
            yield ahead.popleft()


def _build(texts: Iterable[_Text], site: Site, advance: Advance) -> list[str]:
    ours, theirs = itertools.tee(texts)
    documents = (Document(text.name, text.text) for text in theirs)

    def tokenized() -> Iterator[tuple[str, Ids, int]]:
        for text, ids in zip(
            ours, tokenize_documents(documents, _load_tokenizer_once(site.tokenizer)), strict=True
        ):
            advance(len(ids))
            yield text.name, ids, text.digest

    return [build_shard(batch, site) for batch in batches(tokenized(), site)]


def _refuse_conversation(messages: object) -> NoReturn:
    raise NgmError(
        "these texts hold conversations, and an index has no chat template; give --tokenizer MODEL"
    )
