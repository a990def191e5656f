"""`index answers`: a draft corpus of the model's own answers, which foretell its later ones best."""

import logging
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from ngm_onnx.corpus.build import build_index_from_ids
from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.store import check_new
from ngm_onnx.corpus.vocabulary import vocab_size_of
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.generation.loop import NEW_TOKENS, Generator
from ngm_onnx.progress import progress
from ngm_onnx.text.prompts import Named, read_prompts
from ngm_onnx.text.tokens import find_tokenizer

_BATCH_POSITIONS = 8192  # bounds the cache
_BATCH_ROWS = 48  # more are no faster, and an interruption loses the batch in hand
_SORTED_TOGETHER = 256  # prompts; a run that is cut short has then answered the first, not the shortest

Ids = tuple[int, ...]


def index_answers(
    model: StrPath,
    prompts: StrPath,
    output: StrPath,
    *,
    fields: Sequence[str] | None = None,
    max_new_tokens: int = NEW_TOKENS,
    raw: bool = False,
    device: str = "cpu",
    force: bool = False,
) -> Index:
    """Index the greedy answer to each prompt in a file. The prompts themselves are not stored.

    If it is cut short, a new index is written from the answers so far, and an existing one stays as it is.
    """
    check_new(Path(output), force, [Path(prompts)])
    is_new, named = not Path(output).exists(), read_prompts(Path(prompts), fields)
    generator = Generator(model, device)
    if generator.reader:
        raise NgmError("an encoder-decoder is not drafted, so it has no use for a draft corpus")
    names = _encoded(generator, named, raw)
    answers: dict[Ids, list[int]] = {}
    log = logging.getLogger(__name__)
    causes: list[BaseException] = []
    folder = generator.runner.files.folder
    vocabulary = vocab_size_of(find_tokenizer(folder))

    def documents() -> Iterator[tuple[str, list[int]]]:
        """Runs once the output is known to be writable."""
        try:
            _answer(generator, list(names), max_new_tokens, answers)
        except (KeyboardInterrupt, MemoryError, NgmError) as cause:
            if not (is_new and any(answers.values())):
                log.warning("stopped after %d answers; %s was not written", len(answers), output)
                raise
            causes.append(cause)
        if not any(answers.values()):
            raise NgmError("the model's answer to every prompt is empty" + "; try without --raw" * raw)
        for prompt, name in names.items():
            # A model may have more logits than its tokenizer has tokens.
            if ids := list(takewhile(lambda id_: id_ < vocabulary, answers.get(prompt, ()))):
                yield name, ids

    index = build_index_from_ids(documents(), folder, output, force=force)
    if causes:
        log.warning("%s holds the %d answers so far", output, index.num_documents)
        raise causes[0]
    return index


def _encoded(generator: Generator, prompts: list[Named], raw: bool) -> dict[Ids, str]:
    """The name of each distinct prompt. A bad one is refused now, and not hours into the work."""
    names: dict[Ids, str] = {}
    for name, prompt in prompts:
        try:
            names.setdefault(tuple(generator.checked(generator.chat.encode(prompt, raw))), name)
        except NgmError as error:
            raise NgmError(f"{name}: {error}") from error
    return names


def _answer(generator: Generator, prompts: list[Ids], new_tokens: int, answers: dict[Ids, list[int]]) -> None:
    with progress("answering", total=len(prompts)) as bar:
        for batch in _batches(prompts, new_tokens):
            results = generator.generate_batch(batch, max_new_tokens=new_tokens)
            for ids, result in zip(batch, results, strict=True):
                answers[ids] = result.token_ids[: -1 if result.stop_reason == "stop" else None]
            bar.update(len(batch))


def _batches(prompts: list[Ids], new_tokens: int) -> Iterator[list[Ids]]:
    """Of like lengths, so that little is padding."""
    for start in range(0, len(prompts), _SORTED_TOGETHER):
        waiting = sorted(prompts[start : start + _SORTED_TOGETHER], key=len, reverse=True)
        while waiting:
            rows_that_fit = _BATCH_POSITIONS // max(len(waiting[0]) + new_tokens, 1)
            rows = min(max(rows_that_fit, 1), _BATCH_ROWS)
            yield waiting[:rows]
            del waiting[:rows]
