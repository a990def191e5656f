"""A list of words and phrases: reading it, and the ways in which a model may write each."""

import re
import unicodedata
from pathlib import Path

from ngm_onnx.errors import NgmError
from ngm_onnx.text.files import read_lines

MAX_TERMS = 20_000
MAX_CHARACTERS = 200

_SEPARATORS = re.compile(r"[,;](?!\d)")  # one may stand in a name, and more in 1,2,3-triazole
_WRITTEN_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


def read_terms(path: Path) -> list[str]:
    """One to a line. Blank lines, repeats and the order make no difference, nor letter case unless mixed."""
    if not path.exists():
        raise NgmError(f"{path} does not exist")
    terms = set()
    for number, line in enumerate(read_lines(path), 1):
        term = " ".join(unicodedata.normalize("NFC", line).split())
        if term.startswith("# "):
            continue
        if len(_SEPARATORS.findall(term)) > 1 or "\t" in line.strip():
            raise NgmError(
                f"{path}, line {number}: this looks like a list or a table; give one term on each line"
            )
        if len(term) > MAX_CHARACTERS:
            raise NgmError(
                f"{path}, line {number}: a term has at most {MAX_CHARACTERS} characters; give one on each "
                "line, and running text with --corpus"
            )
        if term:
            terms.add(term.lower() if term in _plain_cases(term.lower()) else term)
        if len(terms) > MAX_TERMS:
            raise NgmError(f"{path} has over {MAX_TERMS:,} terms")
    if not terms:
        raise NgmError(f"{path} has no terms")
    return sorted(terms)


def spellings(term: str) -> set[str]:
    """As it stands, as in iPhone, and in each plain letter case."""
    return {term, *_plain_cases(term)}


def needs_no_space(character: str) -> bool:
    """Whether its script has none between words."""
    return unicodedata.name(character, "").startswith(_WRITTEN_WITHOUT_SPACES)


def _plain_cases(term: str) -> tuple[str, ...]:
    each_word = " ".join(word.capitalize() for word in term.split(" "))
    return term.lower(), term.capitalize(), each_word, term.title(), term.upper()
