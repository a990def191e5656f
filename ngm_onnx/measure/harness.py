"""A model as lm-evaluation-harness wants it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ngm_onnx.errors import NgmError
from ngm_onnx.generation.loop import Generator
from ngm_onnx.measure.scoring import Scorer
from ngm_onnx.progress import progress
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.phrases import adds_space

_UNSTATED_CONTEXT = 2048
_UNSTATED_NEW_TOKENS = 256


class OnnxLM(TemplateLM):
    """`generation` overrides each task's generation settings, under the harness's names.

    `chat` says that prompts come through the chat template, and so have their special tokens already.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        batch_size: int = 8,
        chat: bool = False,
        generation: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._generator, self._scorer = Generator(runner), Scorer(runner)
        self._batch_size, self._raw, self._seed = batch_size, not chat, seed
        self._overrides, self._chat = dict(generation or {}), self._generator.chat
        self.max_length = runner.context_length or _UNSTATED_CONTEXT

    @property
    def eot_token_id(self) -> int:
        if not self._chat.stop_ids:
            raise NgmError("the task needs an end-of-text token, and the model's configs name none")
        return min(self._chat.stop_ids)

    @property
    def tokenizer_name(self) -> str:
        return self._generator.runner.files.folder.name

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        special = self._raw if add_special_tokens is None else add_special_tokens
        return self._chat.tokenize(string, special)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if add_generation_prompt:
            return self._chat.render(chat_history, enable_thinking=False)
        return self.apply_chat_template(chat_history[:-1]) + chat_history[-1]["content"]

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        return [self._continuation(*request[1:]) for request in progress("scoring", requests)]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in progress("scoring", requests):
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            totals.append(sum(self._continuation(*make_disjoint_window(window))[0] for window in windows))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        alike, texts = defaultdict(list), [""] * len(requests)
        for index in sorted(range(len(requests)), key=lambda index: -len(prompts[index])):
            alike[repr(requests[index].args[1])].append(index)
        size = self._batch_size
        # A reply starts a text of its own, so a space that the tokenizer adds there is no part of it.
        added = " " if not self._raw and adds_space(self._chat.tokenizer) else ""
        batches = [group[at : at + size] for group in alike.values() for at in range(0, len(group), size)]
        for number, batch in enumerate(progress("generating", batches)):
            asked = requests[batch[0]].args[1] | self._overrides
            settings = normalize_gen_kwargs(asked, _UNSTATED_NEW_TOKENS)
            new_tokens = settings["max_gen_toks"]
            room = max(self.max_length - new_tokens, self.max_length // 2)
            results = self._generator.generate_batch(
                [prompts[index][-room:] for index in batch],
                max_new_tokens=new_tokens,
                stop_texts=settings["until"],
                temperature=settings.get("temperature", 1.0) if settings["do_sample"] else 0.0,
                top_k=settings.get("top_k") or None,
                top_p=settings.get("top_p", 1.0),
                seed=self._seed * len(batches) + number,
            )
            for index, result in zip(batch, results, strict=True):
                texts[index] = result.text.removeprefix(added)
        return texts

    def _continuation(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """Its log-probability, and whether greedy decoding gives it. A long context loses its start."""
        if not continuation:
            return 0.0, True
        if len(continuation) > self.max_length:
            raise NgmError(f"an answer has {len(continuation):,} tokens, more than the model takes")
        ids = np.array((context or [self.prefix_token_id]) + continuation)[-self.max_length - 1 :]
        losses, best = self._scorer.score(ids, len(ids) - len(continuation))
        return -float(losses.sum()), best.tolist() == continuation
