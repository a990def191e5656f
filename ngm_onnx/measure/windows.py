"""Cut texts into windows that a model can take, and draw a sample of them from all over."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ngm_onnx.corpus.overlap import Overlap
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.fixed import room_in
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.progress import progress
from ngm_onnx.text.chat import Chat
from ngm_onnx.text.documents import read_documents
from ngm_onnx.text.tokens import tokenize_documents

Texts = StrPath | Iterable[StrPath]

MIN_TOKENS_TO_SPLIT = 64
MIN_NEW_TOKENS = 256
"""Of a text that is mostly in a corpus, fewer are only the seams between its parts."""


@dataclass(frozen=True)
class Sample:
    windows: list[np.ndarray]
    """Token ids, in the order of the text. The first of each window is only context."""
    text_tokens: int
    """How many tokens could be scored in the whole text."""
    corpus_tokens: int
    """How many more were left out, because a corpus holds them."""


def scored_tokens(windows: Iterable[np.ndarray]) -> int:
    return sum(len(ids) - 1 for ids in windows)


def check_limits(window: int, max_tokens: int, seed: int) -> None:
    if window < 2 or max_tokens < 0 or max_tokens == 1 or seed < 0:
        raise NgmError("the window must be 2 or more, max-tokens 0 or at least 2, and the seed 0 or more")


def sample_windows(
    model: StrPath,
    texts: Texts | None,
    fields: Sequence[str] | None,
    *,
    window: int,
    max_tokens: int,
    seed: int = 0,
    corpora: Sequence[Overlap] = (),
    tokenized: Iterable[np.ndarray] = (),
) -> Sample:
    """Random windows that score at most `max_tokens` tokens (0: all). No window spans two documents.

    What `corpora` hold is left out. With no `texts`, the documents are the `tokenized` ones.
    """
    check_limits(window, max_tokens, seed)
    files = ModelFiles.find(model)
    chat = Chat(files.folder)
    if texts is not None:
        tokenized = tokenize_documents(read_documents(texts, fields, tokenizer=files.folder), chat.tokenizer)
    stride = min(window - 1, (room_in(files) or window) - 1, max_tokens or window)
    lead, rng = np.array(chat.start_ids, np.int64), np.random.default_rng(seed)
    kept: list[tuple[float, int, np.ndarray]] = []  # a heap by lot, with each window's place in the text
    held = total = left_out = 0
    with progress("reading", unit="tokens") as bar:
        for document in tokenized:
            parts = [document]
            for corpus in corpora:
                parts = [new for part in parts for new in corpus.new_parts(part)]
            left_out += len(document) - sum(map(len, parts))
            for piece in (piece for part in parts for piece in _cut(part, lead, stride)):
                heapq.heappush(kept, (rng.random(), total, piece))
                held, total = held + len(piece) - 1, total + len(piece) - 1
                while max_tokens and held - (len(kept[0][2]) - 1) >= max_tokens:
                    held -= len(heapq.heappop(kept)[2]) - 1
            bar.update(len(document))
    if total < min(MIN_NEW_TOKENS, left_out):
        raise NgmError(
            f"{left_out / (left_out + total):.0%} of the text is in the corpus ({left_out:,} tokens), and "
            f"the {total:,} left are too few to judge by; give text that the corpus does not hold"
        )
    if total < 2:
        raise NgmError(f"the text is empty or too short: it has {total} tokens to predict")
    if max_tokens and held > max_tokens:
        kept[0] = (*kept[0][:2], kept[0][2][: max_tokens - held])
    return Sample([ids for _, _, ids in sorted(kept, key=lambda entry: entry[1])], total, left_out)


def _cut(document: np.ndarray, lead: np.ndarray, stride: int) -> Iterator[np.ndarray]:
    """Windows that score each token once. Each starts with `lead` or else with the last token before it."""
    has_lead = np.array_equal(document[: len(lead)], lead)  # as from a chat template
    ids = document if has_lead else np.concatenate([lead, document])
    for start in range(0, len(ids) - 1, stride):
        yield np.concatenate([lead, ids[start + len(lead) : start + stride + 1]])


def halves(windows: Sequence[np.ndarray], seed: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Two random halves with no token in common to predict. The first is shuffled; the second keeps order."""
    if (tokens := scored_tokens(windows)) < MIN_TOKENS_TO_SPLIT:
        raise NgmError(
            f"the text has {tokens} tokens to predict; it takes {MIN_TOKENS_TO_SPLIT} to hold half out"
        )
    stride = tokens // 4  # cuts only the windows of a short text
    pieces = [ids[at : at + stride + 1] for ids in windows for at in range(0, len(ids) - 1, stride)]
    order = np.random.default_rng(seed).permutation(len(pieces))
    cut = np.searchsorted(np.cumsum([len(pieces[i]) - 1 for i in order]), tokens // 2, side="right")
    return [pieces[i] for i in order[:cut]], [pieces[i] for i in sorted(order[cut:])]
