"""Guess the next token from n-gram matches, and say how likely the guess is to be right.

There are three sources: the context, the model's earlier outputs, and a corpus. Each offers the commonest
follower of its longest match, and a logistic model weighs the evidence of all three for each offer.
"""

import math
from typing import NamedTuple

import numpy as np

from ngm_onnx.corpus.index import Index

_MAX_LENGTH = 16
_OCCURRENCES, _CORPUS_OCCURRENCES = 8, 32
_EARLIER_TOKENS = 32_768
_END = 0x10FFFF  # ends an earlier output; ids are taken modulo this, the last character that a str can hold
_LEARNING_RATE = 0.03

WEIGHTS = (
    *(-2.7, 1.1),  # always; the token is in the context
    *(-0.8, 3.0, 1.0, -1.3),  # the context: share; share times log length, and log count; log length
    *(-1.6, 2.5, 0.6, -0.4),  # earlier outputs
    *(-0.7, 2.2, 0.3, -0.4),  # the corpus
)
"""Fitted by benchmarks/fit_guesses.py. They are only a start: each verified guess moves them."""


class Guess(NamedTuple):
    token: int
    probability: float
    features: np.ndarray


class _Match(NamedTuple):
    length: int
    total: int
    followers: list[int]


def spell(ids: list[int]) -> str:
    """One character for each token, so that str.rfind does the searching and nothing has to be indexed."""
    return "".join([chr(id_ % _END) for id_ in ids])


class Guesser:
    def __init__(self, corpus: Index | None = None) -> None:
        self._corpus = corpus
        self.forget()

    def offers(self, context: str) -> list[Guess]:
        """Each source's candidate for the token after a spelled context."""
        tail = context[-_MAX_LENGTH:]
        matches = [_longest(context, tail), _longest(self._earlier, tail), self._in_corpus(tail)]
        guesses = []
        for token in dict.fromkeys(max(found, key=found.count) for _, _, found in matches if found):
            row = [1.0, chr(token) in context]
            for length, total, found in matches:
                share, log_length = found.count(token) / (len(found) or 1), math.log1p(length)
                row += [share, share * log_length, share * math.log1p(total), log_length]
            features = np.array(row)
            probability = 0.5 + math.tanh(features @ self._weights / 2) / 2  # a sigmoid that cannot overflow
            guesses.append(Guess(token, probability, features))
        return guesses

    def best(self, context: str) -> Guess | None:
        return max(self.offers(context), key=lambda guess: guess.probability, default=None)

    def learn(self, guess: Guess, token: int) -> None:
        """`token` is what the model chose where the guess was made."""
        self._weights += _LEARNING_RATE * ((guess.token == token) - guess.probability) * guess.features

    def forget(self) -> None:
        self._earlier, self._weights = "", np.array(WEIGHTS)

    def remember(self, output: list[int]) -> None:
        self._earlier = (self._earlier + spell(output) + chr(_END))[-_EARLIER_TOKENS:]

    def _in_corpus(self, tail: str) -> _Match:
        if self._corpus is None:
            return _Match(0, 0, [])
        length, total, followers = self._corpus.sample([*map(ord, tail)], _MAX_LENGTH, _CORPUS_OCCURRENCES)
        return _Match(length, total, followers.tolist())


def _longest(text: str, tail: str) -> _Match:
    """The latest followers of the longest suffix of `tail` that `text` holds before its own end."""
    length, end = 0, len(text) - 1
    # A longer match can only end where a shorter one does, so each search goes on from the last hit.
    while length < len(tail) and (at := text.rfind(tail[-length - 1 :], 0, end)) >= 0:
        length += 1
        end = at + length
    followers: list[int] = []
    while length and len(followers) < _OCCURRENCES and (at := text.rfind(tail[-length:], 0, end)) >= 0:
        end = at + length - 1
        if (token := ord(text[end + 1])) != _END:
            followers.append(token)
    return _Match(length, len(followers), followers)
