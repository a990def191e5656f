"""Questions to a corpus: how often, what comes next, and where. Queries by token ids need only numpy."""

import functools
import gzip
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.suffixes import Ids, Suffixes
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.text import decoding
from ngm_onnx.text.phrases import adds_space, encode_inside, ends_with, spaced_and_bare
from ngm_onnx.text.tokens import Tokenizer, encode, find_tokenizer, fingerprint, load_tokenizer

_FREQUENT = 4096  # rows; the followers of a match this frequent are worth keeping
_FIRST_REACH, _REACH_GROWTH = 16, 8  # in tokens; a query costs what its match does, however long the context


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
    """A memory-mapped index that `build_index` wrote. A phrase or a context is a text or token ids."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        header = layout.Header.read(self.path)
        self.fingerprint = header.fingerprint
        self.vocab_size = header.vocab_size
        self.num_tokens = header.num_tokens
        self.num_documents = header.num_documents
        self._suffixes = Suffixes(self.path, self.vocab_size)
        self._tally_once = functools.lru_cache(maxsize=1024)(self._tally)

    @property
    def num_bytes(self) -> int:
        """The size on disk."""
        return sum((self.path / name).stat().st_size for name in (layout.HEADER, *layout.FILES))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The index's own copy of the tokenizer that it was built with."""
        return load_tokenizer(self.path)

    def check_tokenizer(self, model: StrPath) -> None:
        """Refuse a model to which the index's ids mean something else."""
        if fingerprint(find_tokenizer(model)) != self.fingerprint:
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
        starts, names = self._documents
        lengths = (np.diff(starts) - 1).tolist()
        return [Entry(number, name, lengths[number]) for number, name in enumerate(names)]

    def tokens(self) -> NDArray[np.int32]:
        """The corpus in reading order, as a new array: `[S, *document, S, *document, ..., S]`.

        The separator S is `vocab_size`, so it sorts after every token.
        """
        return self._slice(0, self.num_tokens + self.num_documents + 1)

    def order(self) -> NDArray[np.int32]:
        """The positions `p` from 1 to `len(tokens()) - 1`, as a new array, sorted by what precedes them.

        The sort key is `tokens[p - 1], tokens[p - 2], ..., tokens[0]`; it runs on through separators.
        `tokens[p]` is that context's follower, or the separator where a document ends.
        """
        return self._positions(range(len(self._suffixes.offsets)))

    def count(self, phrase: str | Ids) -> int:
        """Occurrences inside documents, overlapping ones included. The empty phrase counts the tokens."""
        if isinstance(phrase, str):
            return sum(map(self.count, self._forms(phrase)))
        key = self._suffixes.key(phrase)
        return len(self._suffixes.find(key)) if key else self.num_tokens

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
        counts = self._suffixes.count_each(cast(Sequence[Ids], phrases))
        return np.minimum(counts, self.num_tokens)  # only the empty phrase has more rows

    def next(self, context: str | Ids, n: int | None = None) -> Next:
        """The exact distribution of the next token.

        By default this is the ∞-gram: what follows the longest suffix of the context that has a follower.
        With `n`, it is what follows the last `n - 1` tokens, which may be nothing.
        """
        ids, suffixes = self.encode(context), self._suffixes
        if n is not None:
            if n < 1:
                raise NgmError(f"the order n must be at least 1, not {n}")
            length = min(n - 1, len(ids))
            return self._next(length, suffixes.find(suffixes.key(ids[len(ids) - length :])))
        reach = _FIRST_REACH
        while True:
            key = suffixes.key(ids[-reach:])
            length, rows = suffixes.longest(key)
            if length < reach:
                break
            reach *= _REACH_GROWTH
        while not (found := self._next(length, rows)).total:
            length, rows = suffixes.widen(key, rows)
        return found

    def next_batch(self, contexts: Sequence[str | Ids], n: int | None = None) -> list[Next]:
        """`next` for each context."""
        return [self.next(context, n) for context in contexts]

    def sample(self, ids: Ids, max_length: int, most: int) -> Followers:
        """A fast, bounded `next`: it reads `max_length` ids, and at `most` so many spaced occurrences."""
        suffixes = self._suffixes
        key = suffixes.key(ids[-max_length:])
        length, rows = suffixes.longest(key)
        while length:
            taken = min(len(rows), most)
            followers = suffixes.followers_at(rows.start + np.arange(taken) * len(rows) // taken)
            if len(followers := followers[followers != self.vocab_size]):
                return Followers(length, len(rows) * len(followers) // taken, followers)
            length, rows = suffixes.widen(key, rows)
        return Followers(0, 0, np.empty(0, np.uint32))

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
        forms, suffixes = self._forms(phrase), self._suffixes
        if not (length := max(map(len, forms))):
            raise NgmError("the phrase to search for is empty")
        starts, names = self._documents
        found = [self._positions(suffixes.find(suffixes.key(ids))) - len(ids) for ids in forms]
        positions = np.sort(np.concatenate(found))
        firsts = positions.searchsorted(starts)
        documents = np.flatnonzero(np.diff(firsts))
        hits = []
        for number in documents[:limit].tolist():
            start, end, at = int(starts[number]), int(starts[number + 1]) - 1, int(positions[firsts[number]])
            around = self._slice(max(start, at - margin), min(end, at + length + margin))
            snippet = self.decode(around, inside=at - margin > start)
            occurrences = int(firsts[number + 1] - firsts[number])
            hits.append(Hit(number, names[number], occurrences, at - start, snippet))
        return Found(len(positions), len(documents), hits)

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
    def _documents(self) -> tuple[NDArray[np.int32], list[str]]:
        names = json.loads(gzip.decompress((self.path / layout.NAMES).read_bytes()))
        return np.fromfile(self.path / layout.STARTS, np.int32), names

    def _slice(self, start: int, stop: int) -> NDArray[np.int32]:
        size, width = len(self._suffixes.offsets) + 1, self._suffixes.width
        backwards = self._suffixes.tokens_at(slice((size - stop) * width, (size - start) * width, width))
        return backwards[::-1].astype(np.int32)

    def _positions(self, rows: range) -> NDArray[np.int32]:
        offsets = self._suffixes.offsets
        return (len(offsets) + 1 - offsets[rows.start : rows.stop] // self._suffixes.width).view(np.int32)

    def _next(self, length: int, rows: range) -> Next:
        tokens, counts = (self._tally_once if len(rows) >= _FREQUENT else self._tally)(rows)
        return Next(length, int(counts.sum()), tokens, counts)

    def _tally(self, rows: range) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        followers, counts = np.unique(self._suffixes.followers(rows), return_counts=True)
        real = followers.searchsorted(self.vocab_size)
        commonest = (-counts[:real]).argsort(kind="stable")
        tokens, counts = followers[commonest].astype(np.int64), counts[commonest]
        tokens.flags.writeable = counts.flags.writeable = False  # they may be handed out again
        return tokens, counts


def _shared(first: Ids, second: Ids) -> int:
    """How many ids the two have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))
