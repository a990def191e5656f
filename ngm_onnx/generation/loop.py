"""`generate`: the decoding loop."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus.index import Index
from ngm_onnx.decoder.memory import STRENGTH
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.generation.drafting import Drafter
from ngm_onnx.generation.guessing import Guesser
from ngm_onnx.generation.sampling import Sampling
from ngm_onnx.generation.sources import Sources, Stretch
from ngm_onnx.passes.settings import checked_strength
from ngm_onnx.runtime.runner import Decoding, Runner
from ngm_onnx.text.chat import Chat, Prompt
from ngm_onnx.text.decoding import TextStream

_PREFILL_CHUNK = 256


@dataclass
class Generation:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """The new ones. A stop token is among them, but not in the text."""
    prompt_tokens: int = 0
    stop_reason: str = "length"
    """length, context (the model's is full), stop (a stop token) or text (a stop text)."""
    prefill_seconds: float = 0.0
    """Up to the first token."""
    decode_seconds: float = 0.0
    steps: int = 0
    """Runs of the model after the prefill. With drafting there are fewer than tokens."""
    sources: list[Stretch] | None = None
    """If asked for: the stretches that the model's corpus holds too."""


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
        if corpus is not None:
            corpus.check_tokenizer(self.runner.files.folder)
        self._drafter = Drafter(Guesser(corpus))
        self._remember = remember

    def forget(self) -> None:
        """Drop the earlier outputs, and what was learnt from them."""
        self._drafter.guesser.forget()

    def generate(self, prompt: Prompt, **options: Any) -> Generation:
        """One prompt, with the options of `generate_batch`."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = 128,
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
        on_text: Callable[[str], object] | None = None,
    ) -> list[Generation]:
        """Continue each prompt as it would continue alone; when sampling, each row has its own draws.

        `stop_ids` replace the model's stop tokens. `on_text` gets the first prompt's text as it is made.
        `strength` stands in for that of the model's corpus. `sources` looks up what was copied from it.
        A single prompt is drafted wherever that keeps the result. `draft=True` also drafts for an int4
        model that rounds its activations, whose choices between close tokens can then differ.
        """
        sampling = Sampling(temperature, top_k, top_p)
        if isinstance(prompts, str) or isinstance(stop_texts, str):
            raise NgmError("prompts and stop_texts are lists of texts, not one text")
        if max_new_tokens < 1 or (seed or 0) < 0:
            raise NgmError("max-new-tokens must be 1 or more, and the seed 0 or more")
        self._inputs, finder = self._strength_input(strength), self._sources if sources else None
        stops = self.chat.stop_ids if stop_ids is None else stop_ids
        rows: list[_Row] = []
        for prompt, rng in zip(prompts, np.random.default_rng(seed).spawn(len(prompts)), strict=True):
            ids = self._checked(self.chat.encode(prompt, raw))
            room = (self.runner.context_length or len(ids) + max_new_tokens) - len(ids) + 1
            continued = [] if self.chat.is_templated(prompt, raw) else ids
            stream = TextStream(self.chat.tokenizer, stop_texts, None if rows else on_text, continued)
            result = Generation(
                prompt_tokens=len(ids), stop_reason="context" if room < max_new_tokens else "length"
            )
            rows.append(_Row(ids, min(max_new_tokens, room), sampling, rng, stops, stream, result))
        for group in self._groups(rows):
            self._run(group, not self.runner.rounds_activations if draft is None else draft)
        for row in rows:
            if finder:
                new = row.result.token_ids[: -1 if row.result.stop_reason == "stop" else None]
                row.result.sources = finder.of(row.ids[: row.result.prompt_tokens], new)
        return [row.result for row in rows]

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

    def _start(self, capacity: int, batch: int = 1) -> Decoding:
        decoding = self.runner.start(capacity, batch)
        decoding.inputs = self._inputs
        return decoding

    def _checked(self, ids: list[int]) -> list[int]:
        limit, vocabulary = self.runner.context_length, self.runner.vocab_size
        if not ids:
            raise NgmError("the prompt is empty")
        if limit and len(ids) > limit:
            raise NgmError(f"the prompt has {len(ids):,} tokens, and the model takes at most {limit:,}")
        if min(ids) < 0 or (vocabulary and max(ids) >= vocabulary):
            raise NgmError(f"the prompt has a token id outside the model's vocabulary of {vocabulary}")
        return ids

    def _groups(self, rows: list["_Row"]) -> list[list["_Row"]]:
        """All rows together, unless padding would change them or push one past the context."""
        runner = self.runner
        total = max((len(row.ids) for row in rows), default=0) + max((row.limit for row in rows), default=0)
        can_pad = runner.padding_side and runner.gives_all_logits and not runner.mixes_tokens
        if rows and can_pad and total <= (runner.context_length or total):
            return [rows]
        return [[row] for row in rows]

    def _run(self, rows: list["_Row"], draft: bool) -> None:
        started, width = time.perf_counter(), max(len(row.ids) for row in rows)
        decoding = self._start(width + max(row.limit for row in rows), len(rows))
        for row, logits in zip(rows, self._prefill(decoding, [row.ids for row in rows]), strict=True):
            row.take(logits[-1])
        prefilled = time.perf_counter()
        drafts = draft and len(rows) == 1 and self.runner.can_split and self.runner.gives_all_logits
        steps = self._decode_with_drafts(decoding, rows[0]) if drafts else self._decode(decoding, rows)
        for row in rows:
            row.result.text, row.result.steps = row.stream.finish(), steps
            row.result.prefill_seconds = prefilled - started
            row.result.decode_seconds = time.perf_counter() - prefilled

    def _decode(self, decoding: Decoding, rows: list["_Row"]) -> int:
        steps = 0
        while not all(row.done for row in rows):
            steps += 1
            if (
                decoding.length == self.runner.rotary_switch
            ):  # the cached keys were turned by the short tables
                (row,) = rows
                decoding = self._start(row.result.prompt_tokens + row.limit)
                step = self._prefill(decoding, [row.ids])
            else:
                step = decoding.step(np.array([row.ids[-1:] for row in rows]))
            for row, logits in zip(rows, step, strict=True):
                if not row.done:
                    row.take(logits[0])
        return steps

    def _decode_with_drafts(self, decoding: Decoding, row: "_Row") -> int:
        """Each token is chosen from the model's logits as it would be anyway. While those are the drafted
        ones, the logits for the next are already there; so the result does not depend on the draft."""
        steps, drafter = 0, self._drafter
        if not self._remember:
            self.forget()
        drafter.start(row.ids)
        while not row.done:
            steps, known = steps + 1, len(row.ids)
            draft = drafter.propose(row.limit - len(row.result.token_ids) - 1)
            started = time.perf_counter()
            logits = decoding.step(np.array([[row.ids[-1], *draft]]))[0]
            seconds = time.perf_counter() - started
            for position, drafted in enumerate([*draft, None]):
                if row.take(logits[position]) != drafted or row.done:
                    break
            started = time.perf_counter()
            decoding.rewind(len(row.ids) - 1)
            drafter.observe(len(draft), row.ids[known:], seconds + time.perf_counter() - started)
        drafter.guesser.remember(row.result.token_ids)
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


@dataclass
class _Row:
    """One prompt on its way."""

    ids: list[int]
    limit: int
    sampling: Sampling
    rng: np.random.Generator
    stop_ids: Collection[int]
    stream: TextStream
    result: Generation
    done: bool = False

    def take(self, logits: np.ndarray) -> int:
        token = self.sampling.choose(logits, self.rng)
        self.ids.append(token)
        self.result.token_ids.append(token)
        self.done = len(self.result.token_ids) == self.limit
        if token in self.stop_ids:
            self.done, self.result.stop_reason = True, "stop"
        elif self.stream.add(token):
            self.done, self.result.stop_reason = True, "text"
        return token


def _open_strength(model: ir.Model) -> None:
    """Make the corpus's strength an input, in memory, as `transform --adjustable` does in the file."""
    if (strength := model.graph.initializers.get(STRENGTH)) is not None and not strength.is_graph_input():
        strength.type, strength.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([])
        model.graph.inputs.append(strength)


def generate(
    model: StrPath,
    prompt: Prompt,
    *,
    device: str = "cpu",
    draft_corpus: StrPath | None = None,
    **options: Any,
) -> Generation:
    """Load a model and continue one prompt. See `Generator.generate_batch` for the options."""
    return Generator(model, device, draft_corpus).generate(prompt, **options)
