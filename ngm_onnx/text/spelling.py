"""What kind of text each token id stands for."""

import re
from collections import defaultdict

import numpy as np

from ngm_onnx.folders import StrPath, read_json
from ngm_onnx.text.tokens import find_tokenizer, vocabulary

_MARK = re.compile(r"<\|.*\|>")  # Whisper's timestamps are not declared as special
_SPACES = str.maketrans("Ġ▁", "  ")


def marks_of(tokenizer: StrPath) -> set[int]:
    """A *mark* is a token that is no text, such as a language, a task, a timestamp or the end."""
    added = read_json(find_tokenizer(tokenizer)).get("added_tokens") or ()
    return {token["id"] for token in added if token.get("special") or _MARK.fullmatch(token["content"])}


class Spelling:
    def __init__(self, tokenizer: StrPath, size: int) -> None:
        """Each array has an entry for each of `size` ids. One that the tokenizer lacks counts as a mark."""
        file, marks = find_tokenizer(tokenizer), marks_of(tokenizer)
        spelled = {id_: text for id_, text in vocabulary(file).items() if id_ not in marks}
        self._texts = [spelled.get(id_, "").translate(_SPACES) for id_ in range(size)]

    @property
    def is_text(self) -> np.ndarray:
        return np.array([text != "" for text in self._texts])

    @property
    def starts_word(self) -> np.ndarray:
        return np.array([text[:1] == " " for text in self._texts])

    @property
    def is_letters(self) -> np.ndarray:
        return np.array([text.strip().isalpha() for text in self._texts])

    @property
    def is_capital(self) -> np.ndarray:
        return np.array([text.strip()[:1].isupper() for text in self._texts])

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(text.strip()) for text in self._texts])

    def in_any_case(self, counts: np.ndarray) -> np.ndarray:
        """Each id's count, with those of the ids that differ from it only in letter case."""
        totals: dict[str, float] = defaultdict(float)
        for id_ in np.flatnonzero(counts):
            totals[self._texts[id_].lower()] += counts[id_]
        return np.array([totals.get(text.lower(), 0) for text in self._texts])
