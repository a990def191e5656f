"""Questions to a corpus: how often, what comes next, and where. Queries by token ids need only numpy."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.matches import Ids, Match, Matcher
from ngm_onnx.corpus.search import Holders, holders
from ngm_onnx.corpus.shard import Files, Shard, map_files, open_shards
from ngm_onnx.corpus.sorting import sort_suffixes
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.text import decoding
from ngm_onnx.text.phrases import adds_space, encode_inside, ends_with, spaced_and_bare
from ngm_onnx.text.tokens import Tokenizer, encode, find_tokenizer, fingerprint, load_tokenizer


class Next(NamedTuple):
    """What follows the last `length` tokens of a context: `total` tokens, commonest first."""

    length: int
    total: int
    tokens: NDArray[np.int64]
    counts: NDArray[np.int64]

    def probability(self, token: int) -> float:
        """The token's share of the followers; 0 where there are none."""
        return float(self.counts[self.tokens == token].sum() / max(self.total, 1))


class Followers(NamedTuple):
    """Some of the `total` tokens that follow the last `length` of a context; none if the length is 0."""

    length: int
    total: int
    followers: NDArray[np.uint32]


class Step(NamedTuple):
    """One token of a continuation."""

    token_id: int
    matched_length: int
    probability: float


class Entry(NamedTuple):
    """A document of the corpus."""

    document: int
    name: str
    num_tokens: int


class Hit(NamedTuple):
    """A document that holds a phrase, and the token at which the first of its occurrences starts."""

    document: int
    name: str
    occurrences: int
    position: int
    snippet: str


class Found(NamedTuple):
    """All the occurrences of a phrase, the number of documents that hold it, and the first of those."""

    occurrences: int
    documents: int
    hits: list[Hit]


class Index:
    """An index as it was when it was opened. A phrase or a context is a text or token ids."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.manifest, self._files = _open(self.path)
        self.vocab_size = self.manifest.vocab_size
        self.num_tokens = self.manifest.num_tokens
        self.num_documents = self.manifest.num_documents
        self.num_shards = len(self.manifest.shards) or 1

    @property
    def num_bytes(self) -> int:
        """The size on disk."""
        others = (self.path / layout.MANIFEST, self.tokenizer_file)
        return sum(map(len, self._files.values())) + sum(path.stat().st_size for path in others)

    @functools.cached_property
    def shards(self) -> list[Shard]:
        return open_shards(self.path, self.manifest, self._files)

    @property
    def tokenizer_file(self) -> Path:
        return self.manifest.tokenizer_file(self.path)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The index's own copy of the tokenizer that it was built with."""
        return load_tokenizer(self.tokenizer_file)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of what the ids stand for."""
        return fingerprint(self.tokenizer_file)

    def check(self) -> None:
        """Read every byte, and refuse if any is damaged. A query checks only what its answer rests on."""
        self.manifest.tokenizer_file(self.path)
        for shard in self.shards:
            shard.check()

    def check_tokenizer(self, model: StrPath) -> None:
        """Refuse a model to which the index's ids mean something else."""
        file = find_tokenizer(model)
        if file.read_bytes() != self.tokenizer_file.read_bytes() and fingerprint(file) != self.fingerprint:
            raise NgmError(f"the index {self.path} was made with another tokenizer than that of {model}")

    def encode(self, phrase: str | Ids) -> Ids:
        """A text's token ids; of two forms, the one that is commoner in the corpus. Ids pass through."""
        forms = self._forms(phrase)
        return forms[0] if len(forms) == 1 else max(forms, key=self.count)

    def decode(self, ids: Ids, *, inside: bool = False) -> str:
        """The whole characters that ids spell. `inside` keeps a first space, for ids that follow others."""
        return decoding.decode(self.tokenizer, [int(id_) for id_ in ids], inside=inside)

    def spell(self, token: int) -> str:
        """One token as it stands inside a text. A part of a character is written as <0xE7>."""
        return decoding.spell_token(self.tokenizer, int(token))

    def documents(self) -> list[Entry]:
        """Every document, in reading order."""
        return list(self.entries())

    def entries(self) -> Iterator[Entry]:
        """As `documents`, one at a time."""
        number = 0
        for shard in self.shards:
            for name, length in zip(shard.names(), (np.diff(shard.starts()) - 1).tolist(), strict=True):
                yield Entry(number, name, length)
                number += 1

    def each_document(self) -> Iterator[tuple[str, NDArray[np.int32]]]:
        """Each one's name and ids, read a shard at a time."""
        for shard in self.shards:
            yield from shard.documents()

    def tokens(self) -> NDArray[np.int32]:
        """The corpus in reading order, as a new array: `[S, *document, S, *document, ..., S]`.

        The separator S is `vocab_size`, so it sorts after every token.
        """
        if (size := self.num_tokens + self.num_documents + 1) > layout.MAX_TOKENS:
            raise NgmError(
                f"{self.num_tokens:,} tokens are too many to hold at once, as a model does: the limit is "
                f"{layout.MAX_TOKENS:,}; `transform --corpus-size` takes a part of them"
            )
        tokens, at = np.empty(size, np.int32), 0
        for shard in self.shards:
            own = shard.all_tokens()
            tokens[at : at + len(own)] = own
            at += len(own) - 1  # the next shard's first separator is this one's last
        return tokens

    def order(self) -> NDArray[np.int32]:
        """The positions `p` from 1 to `len(tokens()) - 1`, as a new array, sorted by what precedes them.

        The sort key is `tokens[p - 1], tokens[p - 2], ..., tokens[0]`; it runs on through separators.
        `tokens[p]` is that context's follower, or the separator where a document ends.
        """
        if self.num_shards == 1:
            return self.shards[0].positions(self.shards[0].suffixes.rows).astype(np.int32)
        backwards = self.tokens()[::-1]
        places = sort_suffixes(backwards)
        return len(backwards) - places[places > 0]

    def count(self, phrase: str | Ids) -> int:
        """Occurrences inside documents, overlapping ones included. The empty phrase counts the tokens."""
        if isinstance(phrase, str):
            return sum(map(self.count, self._forms(phrase)))
        return self._matcher.count(phrase) if len(phrase) else self.num_tokens

    def count_spaced(self, text: str) -> int:
        """The occurrences that `count` misses because their first token starts with a space."""
        spaced = list(self.encode(" " + text))
        is_counted = any(ends_with(spaced, list(form)) for form in self._forms(text))
        return 0 if is_counted else self.count(spaced)

    def count_batch(self, phrases: Sequence[str | Ids]) -> NDArray[np.int64]:
        """`count` for many phrases, of any lengths, searched together."""
        if any(isinstance(phrase, str) for phrase in phrases):
            forms = [self._forms(phrase) for phrase in phrases]
            firsts = np.cumsum([0, *map(len, forms[:-1])])
            return np.add.reduceat(self.count_batch([ids for each in forms for ids in each]), firsts)
        counts = self._matcher.count_each(cast(Sequence[Ids], phrases))
        return np.minimum(counts, self.num_tokens)  # only the empty phrase has more rows

    def next(self, context: str | Ids, n: int | None = None) -> Next:
        """The exact distribution of the next token.

        By default this is the ∞-gram: what follows the longest suffix of the context that has a follower.
        With `n`, it is what follows the last `n - 1` tokens, which may be nothing.
        """
        ids = self.encode(context)
        if n is None:
            return self._longest(ids, shortest=0) or self._next(0, ())
        if n < 1:
            raise NgmError(f"the order n must be at least 1, not {n}")
        length = min(n - 1, len(ids))
        return self._next(length, self._matcher.find(ids[len(ids) - length :]))

    def next_batch(self, contexts: Sequence[str | Ids], n: int | None = None) -> list[Next]:
        """`next` for each context."""
        return [self.next(context, n) for context in contexts]

    def sample(self, ids: Ids, max_length: int, most: int) -> Followers:
        """`next` for the last `max_length` ids, as at `most` so many followers, in their true proportions."""
        if not (found := self._longest(ids[-max_length:], shortest=1)):
            return Followers(0, 0, np.empty(0, np.uint32))
        taken = min(found.total, most)
        middles = (2 * np.arange(taken) + 1) * found.total // (2 * taken)
        followers = found.tokens[found.counts.cumsum().searchsorted(middles, "right")]
        return Followers(found.length, found.total, followers.astype(np.uint32))

    def probabilities(self, context: str | Ids, continuation: str | Ids, n: int | None = None) -> list[Step]:
        """Each token of a continuation in turn, with the probability that `next` gives it."""
        before = list(self.encode(context))
        if isinstance(context, str) and isinstance(continuation, str):
            # A token can span the join, so the whole is encoded, in the form that the context has.
            forms = sorted(self._forms(context + continuation), key=self.count, reverse=True)
            ids = list(max(forms, key=lambda form: _shared(before, form)))
            del before[_shared(before, ids) :]
        elif isinstance(continuation, str) and before and self._adds_space:
            ids = [*before, *encode_inside(self.tokenizer, continuation)]
        else:
            ids = [*before, *self.encode(continuation)]
        steps = []
        for token in ids[len(before) :]:
            found = self.next(before, n)
            steps.append(Step(int(token), found.length, found.probability(token)))
            before.append(token)
        return steps

    def generate(
        self, prompt: str | Ids = (), max_new_tokens: int = 64, n: int | None = None, seed: int | None = None
    ) -> list[int]:
        """New ids sampled from `next`. At a fixed order it stops where nothing follows."""
        ids, random = list(self.encode(prompt)), np.random.default_rng(seed and abs(seed))
        start = len(ids)
        while len(ids) - start < max_new_tokens and (found := self.next(ids, n)).total:
            draw = random.integers(found.total) + 1
            ids.append(int(found.tokens[found.counts.cumsum().searchsorted(draw)]))
        return ids[start:]

    def search(self, phrase: str | Ids, limit: int = 10, margin: int = 12) -> Found:
        """The first `limit` documents that hold a phrase, each with `margin` tokens on either side of it."""
        return self.search_all([[phrase]], limit, margin)

    def search_all(self, clauses: Sequence[Sequence[str | Ids]], limit: int = 10, margin: int = 12) -> Found:
        """As `search`, for documents that hold a phrase of each clause: `[[a], [b, c]]` is a and (b or c)."""
        if not clauses or any(isinstance(clause, str) or not len(clause) for clause in clauses):
            raise NgmError('give a list of clauses, each a list of phrases, such as [["a"], ["b", "c"]]')
        phrases = [[tuple(ids) for phrase in clause for ids in self._forms(phrase)] for clause in clauses]
        if not all(map(all, phrases)):
            raise NgmError("the phrase to search for is empty")
        occurrences, documents, hits = 0, 0, list[Hit]()
        for found in holders(self._matcher, phrases):
            occurrences += int(found.occurrences.sum())
            documents += len(found.documents)
            if wanted := min(limit - len(hits), len(found.documents)):
                hits += self._hits(found, wanted, margin)
        return Found(occurrences, documents, hits)

    def _hits(self, found: Holders, wanted: int, margin: int) -> Iterator[Hit]:
        names, starts = found.shard.names(), found.shard.starts()
        columns = (found.documents, found.occurrences, found.first_positions, found.first_lengths)
        for number, occurrences, at, length in np.transpose(columns)[:wanted].tolist():
            start, end = int(starts[number]), int(starts[number + 1]) - 1
            around = found.shard.tokens(max(start, at - margin), min(end, at + length + margin))
            snippet = self.decode(around, inside=at - margin > start)
            yield Hit(found.documents_before + number, names[number], occurrences, at - start, snippet)

    def _forms(self, phrase: str | Ids) -> Sequence[Ids]:
        """The ids that a phrase has in the corpus. A tokenizer that adds a space may give two forms."""
        if not isinstance(phrase, str):
            return [phrase]
        if self._adds_space:
            return spaced_and_bare(self.tokenizer, phrase)
        return [encode(self.tokenizer, phrase)]

    @functools.cached_property
    def _adds_space(self) -> bool:
        return adds_space(self.tokenizer)

    @functools.cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self.shards, self.vocab_size)

    def _longest(self, ids: Ids, shortest: int) -> Next | None:
        """For the longest suffix that has a follower, if it has `shortest` tokens or more."""
        for length, match in self._matcher.suffixes_of(ids):
            if length >= shortest and (found := self._next(length, match)).total:
                return found
        return None

    def _next(self, length: int, match: Match) -> Next:
        tokens, counts = self._matcher.tally(match)
        return Next(length, int(counts.sum()), tokens, counts)


def _open(folder: Path) -> tuple[layout.Manifest, Files]:
    manifest = layout.Manifest.read(folder)
    while True:
        try:
            return manifest, map_files(folder, manifest)
        except NgmError:
            # A writer may have replaced the manifest just now, and taken the old one's shards away.
            earlier, manifest = manifest, layout.Manifest.read(folder)
            if manifest == earlier:
                raise


def _shared(first: Ids, second: Ids) -> int:
    """How many ids the two have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))
