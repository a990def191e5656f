"""Whole lines: how many of them greedy decoding would complete exactly, given all the text before."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from ngm_onnx.text.decoding import spell_token
from ngm_onnx.text.tokens import Tokenizer


def exact_lines(tokenizer: Tokenizer, windows: Sequence[np.ndarray], best: np.ndarray) -> np.ndarray:
    """1 or 0 for each line that is not blank and lies whole in a window. `best` is each token's prediction.

    A line's indentation is given. It must also end where it does, whatever is predicted after that.
    """
    spell = cache(lambda token: spell_token(tokenizer, token))
    right, start = [], 0
    for ids in windows:
        texts, guesses = [*map(spell, ids.tolist())], best[start : start + len(ids) - 1].tolist()
        for first, last in line_spans(texts):
            ends_there = spell(guesses[last - 1]).partition("\n")[:2] == texts[last].partition("\n")[:2]
            right.append(ends_there and guesses[first - 1 : last - 1] == ids[first:last].tolist())
        start += len(guesses)
    return np.array(right, float)


def line_spans(texts: list[str]) -> Iterator[tuple[int, int]]:
    """Each line's first token that is more than white space, and the token that holds its end."""
    for before, last in pairwise(at for at, text in enumerate(texts) if "\n" in text):
        begun = texts[before].rpartition("\n")[2].strip()  # then the line's start would be given
        starts = [at for at in range(before + 1, last + 1) if texts[at].partition("\n")[0].strip()]
        if starts and not begun:
            yield starts[0], last
