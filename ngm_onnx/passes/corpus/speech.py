"""What the scorer for speech sees beyond the counts, and where it keeps still."""

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.tables import SEPARATOR
from ngm_onnx.passes import matching
from ngm_onnx.passes.corpus.candidates import Candidates
from ngm_onnx.passes.splice import Splice
from ngm_onnx.subgraphs import speech
from ngm_onnx.text.spelling import Spelling

TRAITS = ("starts_word", "letters", "capital", "length", "log_id", "as_word_end", "as_fragment")

REACH = 4.0
"""In nats. Overturning the model by more mended next to nothing, and could put whole phrases in."""

_REPEAT = 3  # tokens
_LONGEST = 8  # letters


def traits_of(spelling: Spelling, tokens: np.ndarray) -> np.ndarray:
    """[id, trait]. An id is a fair stand-in for how rare a token is in general. The last two say how often
    the corpus's `tokens` have it, in any letter case, at a word's end and with more letters to come."""
    starts_word, is_letters = spelling.starts_word, spelling.is_letters
    size = len(starts_word)
    ids = np.where(tokens == SEPARATOR, size, tokens).astype(np.int32)
    goes_on = np.append(is_letters & ~starts_word, False)[ids[1:]]
    counts = (np.bincount(ids[:-1][where], minlength=size + 1)[:size] for where in (~goes_on, goes_on))
    columns = [starts_word, is_letters, spelling.is_capital, spelling.lengths.clip(max=_LONGEST)]
    columns += [np.log(np.arange(size) + 10), *(np.log(spelling.in_any_case(some) + 0.3) for some in counts)]
    return np.stack(columns, 1).astype(np.float32)


def limited(into: Splice, found: Candidates, score: ir.Value) -> ir.Value:
    """The favourites come last among the candidates, and the likeliest first among them."""
    return into.call(speech.within_reach, score, [-found.favourites], REACH)


def presence(into: Splice, found: Candidates, counted: ir.Value, recent: ir.Value) -> ir.Value:
    back, distances = (
        np.arange(_REPEAT, dtype=np.int32)[:, None],
        np.arange(1, matching.AMONG_MARKS - _REPEAT + 1),
    )
    is_new = into.call(speech.is_new, recent, back, back + distances.astype(np.int32))
    return into.op("Mul", into.call(speech.favoured, counted, found.p, found.bar), is_new)
