"""`generate`: the decoding loop."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.index import Index
from ngm_onnx.decoder.memory import STRENGTH
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.generation.agreement import least_step
from ngm_onnx.generation.drafting import Drafter
from ngm_onnx.generation.guessing import Guesser
from ngm_onnx.generation.reading import Reader, Task
from ngm_onnx.generation.rows import Generation, Row
from ngm_onnx.generation.sampling import Sampling
from ngm_onnx.generation.sources import Sources
from ngm_onnx.generation.steps import Steps
from ngm_onnx.passes.settings import checked_strength
from ngm_onnx.passes.stored_corpus import lookup_in
from ngm_onnx.runtime.decoding import Decoding
from ngm_onnx.runtime.feeds import Encoded
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.chat import Chat, Prompt
from ngm_onnx.text.decoding import TextStream

_PREFILL_CHUNK = 256
NEW_TOKENS, _NEW_TOKENS_OF_SPEECH = 128, 224


class Generator:
    """A model that stays loaded for many prompts. Not thread-safe.

    With `remember`, it also drafts from its earlier outputs. That shows in the time that an answer takes,
    so it is only for callers who may learn of each other's texts.
    """

    def __init__(
        self,
        model: StrPath | Runner,
        device: str = "cpu",
        draft_corpus: StrPath | None = None,
        *,
        remember: bool = False,
    ) -> None:
        corpus = None if draft_corpus is None else Index(draft_corpus)
        self.runner = model if isinstance(model, Runner) else Runner(model, device, _open_strength)
        if self.runner.takes_embeddings:
            raise NgmError("this decoder takes inputs_embeds; run it in the app that makes them")
        self.chat = Chat(self.runner.files.folder)
        self.reader = Reader(self.runner, self.chat) if self.runner.has_encoder else None
        self._may_waste_corpus = corpus is not None
        if corpus is not None and not self.reader:
            corpus.check_tokenizer(self.runner.files.folder)
        self._drafter = Drafter(Guesser(corpus, lookup_in(self.runner.corpus_tables)))
        self._remember = remember

    def forget(self) -> None:
        """Drop the earlier outputs, and what was learnt from them."""
        self._drafter.guesser.forget()

    def generate(self, prompt: Prompt | StrPath | Task, **options: Any) -> Generation:
        """One prompt, with the options of `generate_batch`."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self,
        prompts: Sequence[Any],
        *,
        max_new_tokens: int | None = None,
        raw: bool = False,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_ids: Collection[int] | None = None,
        stop_texts: Sequence[str] = (),
        draft: bool | None = None,
        strength: float | None = None,
        sources: bool = False,
        language: str | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> list[Generation]:
        """Continue each prompt as it would continue alone; when sampling, each row has its own draws.

        An encoder-decoder's prompt is its source: a text, or the path of a sound or an image. Whisper tells
        the `language` itself unless it is given. `max_new_tokens` is 128, or 224 for each 30 s of sound.
        `stop_ids` replace the model's stop tokens. `on_text` gets the first prompt's text as it is made.
        `strength` stands in for that of the model's corpus. `sources` looks up what was copied from it.
        A single prompt is drafted wherever that keeps the result and saves time. `draft=True` also drafts
        for an int4 model where it does not, and choices between close tokens can then differ.
        """
        sampling = Sampling(temperature, top_k, top_p)
        if isinstance(prompts, str) or isinstance(stop_texts, str):
            raise NgmError("prompts and stop_texts are lists of texts, not one text")
        if max_new_tokens is None:
            max_new_tokens = _NEW_TOKENS_OF_SPEECH if self.reader and self.reader.hears else NEW_TOKENS
        if max_new_tokens < 1 or (seed or 0) < 0:
            raise NgmError("max-new-tokens must be 1 or more, and the seed 0 or more")
        if language is not None and not self.reader:
            raise NgmError("--language is only for multilingual speech models")
        self._inputs, finder = self._strength_input(strength), self._sources if sources else None
        stops = self.chat.stop_ids if stop_ids is None else stop_ids

        def new_row(at: int, ids: list[int], continued: list[int]) -> Row:
            room = (self.runner.context_length or len(ids) + max_new_tokens) - len(self.checked(ids)) + 1
            stream = TextStream(self.chat.tokenizer, stop_texts, None if at else on_text, continued)
            result = Generation(
                prompt_tokens=len(ids), stop_reason="context" if room < max_new_tokens else "length"
            )
            return Row(ids, min(max_new_tokens, room), sampling, rngs[at], stops, stream, result)

        def run(rows: list[Row]) -> list[Generation]:
            for group in self._groups(rows):
                self._run(group, draft)
            for row in rows:
                row.result.sources = finder.of(*row.prompt_and_text()) if finder else None
            return [row.result for row in rows]

        rngs = np.random.default_rng(seed).spawn(len(prompts))
        if reader := self.reader:
            results, on_text = [], on_text and _without_first_space(on_text)
            for at, source in enumerate(prompts):
                tasks = reader.tasks(source, language)
                rows = (
                    replace(new_row(at, [*t.ids], []), encoded=t.encoded, rules=reader.rules(t))
                    for t in tasks
                )
                results.append(Generation.of_windows([run([window])[0] for window in rows]))
            return results
        encoded = ((self.chat.encode(prompt, raw), self.chat.is_templated(prompt, raw)) for prompt in prompts)
        return run([new_row(at, ids, [] if is_chat else ids) for at, (ids, is_chat) in enumerate(encoded)])

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self.runner.files)

    def _strength_input(self, strength: float | None) -> dict[str, np.ndarray]:
        if strength is None:
            return {}
        if self.runner.strength is None:
            raise NgmError(
                "--strength needs a model with a corpus, transformed by this release or a later one"
            )
        return {STRENGTH: np.array(checked_strength(strength), np.float32)}

    def _start(self, capacity: int, batch: int = 1, encoded: Encoded | None = None) -> Decoding:
        decoding = self.runner.start(capacity, batch, encoded=encoded)
        decoding.inputs = self._inputs
        return decoding

    def checked(self, ids: list[int]) -> list[int]:
        """A prompt's ids, if the model can take them."""
        limit, vocabulary = self.runner.context_length, self.runner.vocab_size
        if not ids:
            raise NgmError("the prompt is empty")
        if limit and len(ids) > limit:
            raise NgmError(f"the prompt has {len(ids):,} tokens, and the model takes at most {limit:,}")
        if min(ids) < 0 or (vocabulary and max(ids) >= vocabulary):
            raise NgmError(f"the prompt has a token id outside the model's vocabulary of {vocabulary}")
        return ids

    def _groups(self, rows: list[Row]) -> list[list[Row]]:
        """All rows together, unless padding would change them or push one past the context."""
        runner = self.runner
        total = max((len(row.ids) for row in rows), default=0) + max((row.limit for row in rows), default=0)
        can_pad = runner.padding_side and runner.gives_all_logits and not runner.mixes_tokens
        if rows and can_pad and total <= (runner.context_length or total):
            return [rows]
        return [[row] for row in rows]

    @cached_property
    def _least_step(self) -> int | None:
        return least_step(self.runner)

    def _plan(self, sampling: Sampling, draft: bool | None) -> tuple[bool, bool]:
        """Whether steps carry drafts, and whether one that has none is filled up to agree with them."""
        if not self.runner.rounds_activations:
            return draft is None or draft, False
        if sampling.temperature and not draft:  # too few guesses would be taken to pay for filled steps
            return False, False
        can_agree, fills = self._least_step is not None, self._least_step == 2
        return (can_agree if draft is None else draft), fills

    def _run(self, rows: list[Row], draft: bool | None) -> None:
        started, width = time.perf_counter(), max(len(row.ids) for row in rows)
        can_draft = len(rows) == 1 and self.runner.can_split and self.runner.gives_all_logits
        drafts, fills = self._plan(rows[0].sampling, draft) if can_draft else (False, False)
        if self._may_waste_corpus and not drafts:
            self._may_waste_corpus = False  # once is enough
            logging.getLogger(__name__).warning(
                "drafting is off for this run, so the draft corpus is not used"
            )
        decoding = self._start(width + max(row.limit for row in rows), len(rows), rows[0].encoded)
        for row, logits in zip(rows, self._prefill(decoding, [row.ids for row in rows]), strict=True):
            row.take(logits[-1])
        prefilled = time.perf_counter()
        if can_draft:
            alone = Steps(decoding, rows[0], self.runner.context_length, fills)
            steps = self._decode_with_drafts(alone) if drafts else alone.run(None)
        else:
            steps = self._decode(decoding, rows)
        for row in rows:
            row.result.text, row.result.steps = row.stream.finish(), steps
            row.result.prefill_seconds = prefilled - started
            row.result.decode_seconds = time.perf_counter() - prefilled

    def _decode(self, decoding: Decoding, rows: list[Row]) -> int:
        steps = 0
        while not all(row.done for row in rows):
            steps += 1
            if decoding.length == self.runner.rotary_switch:  # the short tables turned the cached keys
                (row,) = rows
                decoding = self._start(row.result.prompt_tokens + row.limit)
                step = self._prefill(decoding, [row.ids])
            else:
                step = decoding.step(np.array([row.ids[-1:] for row in rows]))
            for row, logits in zip(rows, step, strict=True):
                if not row.done:
                    row.take(logits[0])
        return steps

    def _decode_with_drafts(self, alone: Steps) -> int:
        if not self._remember:
            self.forget()
        steps = alone.run(self._drafter)
        self._drafter.guesser.remember(alone.row.result.token_ids)
        return steps

    def _prefill(self, decoding: Decoding, prompts: list[list[int]]) -> np.ndarray:
        lengths = np.array([len(ids) for ids in prompts])
        mask = np.arange(lengths.max()) < lengths[:, None]
        if self.runner.padding_side == "left":
            mask = mask[:, ::-1]
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate(prompts)
        # Chunks bound the attention scores' memory. GroupQueryAttention takes them only for one row.
        chunk = _PREFILL_CHUNK if len(prompts) == 1 and self.runner.can_split else mask.shape[1]
        for start in range(0, mask.shape[1], chunk):
            logits = decoding.step(tokens[:, start : start + chunk], mask[:, start : start + chunk], keep=1)
        return logits


def _without_first_space(listener: Callable[[str], object]) -> Callable[[str], object]:
    has_begun = False

    def pass_on(piece: str) -> None:
        nonlocal has_begun
        if piece := piece if has_begun else piece.lstrip():
            has_begun = True
            listener(piece)

    return pass_on


def _open_strength(model: ir.Model) -> None:
    """Make the corpus's strength an input, in memory, as `transform --adjustable` does in the file."""
    if (strength := model.graph.initializers.get(STRENGTH)) is not None and not strength.is_graph_input():
        strength.type, strength.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([])
        model.graph.inputs.append(strength)


def generate(
    model: StrPath,
    prompt: Prompt | StrPath,
    *,
    device: str = "cpu",
    draft_corpus: StrPath | None = None,
    **options: Any,
) -> Generation:
    """Load a model and continue one prompt. See `Generator.generate_batch` for the options."""
    return Generator(model, device, draft_corpus).generate(prompt, **options)
