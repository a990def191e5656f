"""Guess the next token from n-gram matches, and say how likely the guess is to be right.

There are four sources: the context, the model's earlier outputs, a draft corpus, and the corpus that the
model holds. Each offers the commonest follower of its longest match, and a logistic model weighs the evidence
of all four for each offer. It is plain Python, since after a step each NumPy call takes 10 µs or more.
"""

import math
from operator import mul
from typing import NamedTuple

from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.table_lookup import NO_MATCH, Match, TableLookup
from ngm_onnx.corpus.tables import MAX_LENGTH

_FOLLOWERS = 8  # the latest in a text, and the commonest in an index
_SURE_LENGTH = 6  # after so long a match in the context, a corpus adds less than asking it costs
_EARLIER_TOKENS = 32_768
_END = 0x10FFFF  # ends an earlier output; ids are taken modulo this, the last character that a str can hold
_LEARNING_RATE = 0.03

WEIGHTS = (
    *(-3.0, 1.2),  # always; the token is in the context
    *(-0.5, 2.6, 1.4, -1.2),  # the context: share; share times log length, and log count; log length
    *(-0.7, 1.6, 0.6, -0.3),  # earlier outputs
    *(-1.0, 2.0, 0.4, -0.3),  # the draft corpus
    *(-2.9, 3.6, 0.8, -0.6),  # the model's corpus
)
"""Fitted by benchmarks/fit_guesses.py. They are only a start: each verified guess moves them."""


class Guess(NamedTuple):
    token: int
    probability: float
    features: list[float]


def spell(ids: list[int]) -> str:
    """One character for each token, so that str.rfind does the searching and nothing has to be indexed."""
    return "".join([chr(id_ % _END) for id_ in ids])


class Guesser:
    _weights: list[float]

    def __init__(self, draft_corpus: Index | None = None, own_corpus: TableLookup | None = None) -> None:
        self._draft_corpus, self._own_corpus = draft_corpus, own_corpus
        self.forget()

    def offers(self, context: str) -> list[Guess]:
        """Each source's candidate for the token after a spelled context."""
        matches, guesses = self._matches(context), []
        for token in dict.fromkeys(max(shares, key=shares.__getitem__) for *_, shares in matches if shares):
            features = [1.0, chr(token) in context]
            for length, total, shares in matches:
                share, log_length = shares.get(token, 0.0), math.log1p(length)
                features += [share, share * log_length, share * math.log1p(total), log_length]
            score = sum(map(mul, features, self._weights))
            guesses.append(Guess(token, 0.5 + math.tanh(score / 2) / 2, features))  # a sigmoid
        return guesses

    def best(self, context: str) -> Guess | None:
        return max(self.offers(context), key=lambda guess: guess.probability, default=None)

    def learn(self, guess: Guess, token: int) -> None:
        """`token` is what the model chose where the guess was made."""
        step = _LEARNING_RATE * ((guess.token == token) - guess.probability)
        self._weights = [weight + step * x for weight, x in zip(self._weights, guess.features, strict=True)]

    def forget(self) -> None:
        self._earlier, self._weights = "", list(WEIGHTS)

    def remember(self, output: list[int]) -> None:
        self._earlier = (self._earlier + spell(output) + chr(_END))[-_EARLIER_TOKENS:]

    def _matches(self, context: str) -> list[Match]:
        tail = context[-MAX_LENGTH:]
        in_context, earlier = _longest(context, tail), _longest(self._earlier, tail)
        if in_context.length >= _SURE_LENGTH:
            return [in_context, earlier, NO_MATCH, NO_MATCH]
        ids, drafts, own = [*map(ord, tail)], self._draft_corpus, self._own_corpus
        in_drafts = _in_index(drafts, ids) if drafts else NO_MATCH
        return [in_context, earlier, in_drafts, own.longest(ids) if own else NO_MATCH]


def _in_index(index: Index, ids: list[int]) -> Match:
    length, total, tokens, counts = index.next(ids)
    commonest = zip(tokens[:_FOLLOWERS].tolist(), counts[:_FOLLOWERS].tolist(), strict=True)
    return Match(length, total, {token: count / total for token, count in commonest}) if length else NO_MATCH


def _longest(text: str, tail: str) -> Match:
    """The latest followers of the longest suffix of `tail` that `text` holds before its own end."""
    length, end = 0, len(text) - 1
    # A longer match can only end where a shorter one does, so each search goes on from the last hit.
    while length < len(tail) and (at := text.rfind(tail[-length - 1 :], 0, end)) >= 0:
        length += 1
        end = at + length
    if not length:
        return NO_MATCH
    followers: list[int] = []
    while len(followers) < _FOLLOWERS and (at := text.rfind(tail[-length:], 0, end)) >= 0:
        end = at + length - 1
        if (token := ord(text[end + 1])) != _END:
            followers.append(token)
    return Match.of(length, len(followers), followers)
