"""How much each token of each term is boosted. It is all worked out before the model runs.

A token's boost is a weighted sum of what is known of it, and always above 0. A term's first token has weights
of its own: little speaks for the term yet, and the token may start many other words.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files

from ngm_onnx.corpus.tables import MAX_LENGTH
from ngm_onnx.corpus.terms import Prefix
from ngm_onnx.folders import StrPath
from ngm_onnx.text.phrases import encode_inside
from ngm_onnx.text.spelling import marks_of
from ngm_onnx.text.terms import needs_no_space, spellings
from ngm_onnx.text.tokens import Tokenizer, load_tokenizer

Features = dict[str, float]
Step = tuple[Prefix, int]
"""The first tokens of a term, and the next."""

_FITTED_TERMS = 1000
"""A longer list is taken to be said no more often, in all, than one of this length."""
_LEAST = 0.1


def default_weights() -> Features:
    """Fitted by benchmarks/fit_speech.py."""
    return json.loads((files(__package__) / "weights.json").read_text(encoding="utf-8"))


def steps_of(terms: Sequence[str], source: StrPath) -> dict[Step, Features]:
    """Each step through each spelling of each term, with what is known of it. `source` has the tokenizer.

    A spelling is left out if it takes a mark, such as the token for unknown text.
    """
    tokenizer, marks = load_tokenizer(source), marks_of(source)
    ways: dict[Step, list[tuple[str, str, Prefix]]] = defaultdict(list)
    for term in terms:
        for text, ids, first in _ways_to_write(term, tokenizer):
            for at in range(first if marks.isdisjoint(ids) else len(ids), min(len(ids), MAX_LENGTH + 1)):
                ways[ids[:at], ids[at]].append((term, text, ids[at + 1 :]))
    letters = cache(lambda token: len(tokenizer.decode([token]).strip()))
    share, steps = min(_FITTED_TERMS / len(terms), 1), {}
    for (prefix, token), through in ways.items():
        known = {
            "bias": 1.0,
            "rarity": _rarity(token),
            "letters": min(letters(token), 8),
            "terms": math.log(share * len({term for term, _, _ in through})),
            "upper": float(all(text.isupper() for _, text, _ in through)),
        }
        if prefix:
            known["first_rarity"], known["deep"] = _rarity(prefix[0]), float(len(prefix) > 1)
            known["letters_before"] = min(sum(map(letters, prefix)), 8)
        else:
            known["capital"] = float(all(text[0].isupper() for _, text, _ in through))
            known["letters_after"] = min(8, *(sum(map(letters, rest)) for _, _, rest in through))
        steps[prefix, token] = {f"{'next' if prefix else 'first'}_{name}": x for name, x in known.items()}
    return steps


def boosts(steps: Mapping[Step, Features], weights: Features) -> dict[Prefix, dict[int, float]]:
    found: dict[Prefix, dict[int, float]] = defaultdict(dict)
    for (prefix, token), features in steps.items():
        found[prefix][token] = max(sum(weights[name] * value for name, value in features.items()), _LEAST)
    return found


def _ways_to_write(term: str, tokenizer: Tokenizer) -> Iterator[tuple[str, Prefix, int]]:
    """Each spelling, its ids, and the first of them to boost. With no space before it, as after a bracket,
    a term is only gone on with: its first token could stand inside any word."""
    for text in sorted(spellings(term)):
        spaced = tuple(encode_inside(tokenizer, f" {text}"))
        yield text, spaced, int(not tokenizer.decode(spaced[:1]).strip())  # a space alone starts nothing
        yield text, tuple(encode_inside(tokenizer, text)), int(not needs_no_space(term[0]))


def _rarity(token: int) -> float:
    """An id is a fair stand-in for it. One of 3,000 is 0."""
    return math.log((token + 10) / 3010)
