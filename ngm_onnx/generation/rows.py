"""One prompt on its way through the loop, and its result."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from ngm_onnx.generation.rules import Rules
from ngm_onnx.generation.sampling import Sampling
from ngm_onnx.generation.sources import Stretch
from ngm_onnx.runtime.feeds import Encoded
from ngm_onnx.text.decoding import TextStream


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

    @classmethod
    def of_windows(cls, parts: Sequence["Generation"]) -> "Generation":
        """One transcript. It ended with a stop only if each window did."""
        return cls(
            "".join(part.text for part in parts).lstrip(),
            [token for part in parts for token in part.token_ids],
            sum(part.prompt_tokens for part in parts),
            next((part.stop_reason for part in parts if part.stop_reason != "stop"), "stop"),
            sum(part.prefill_seconds for part in parts),
            sum(part.decode_seconds for part in parts),
            sum(part.steps for part in parts),
            None if parts[0].sources is None else [found for part in parts for found in part.sources or ()],
        )


@dataclass
class Row:
    ids: list[int]
    limit: int
    sampling: Sampling
    rng: np.random.Generator
    stop_ids: Collection[int]
    stream: TextStream
    result: Generation
    encoded: Encoded | None = None
    rules: Rules | None = None
    done: bool = False

    def prompt_and_text(self) -> tuple[list[int], list[int]]:
        """Their ids, without a stop token."""
        start = self.result.prompt_tokens
        return self.ids[:start], self.ids[start : -1 if self.result.stop_reason == "stop" else None]

    def take(self, logits: np.ndarray) -> int:
        if self.rules:
            logits = self.rules.apply(logits, self.result.token_ids)
        token = self.sampling.choose(logits, self.rng)
        self.ids.append(token)
        self.result.token_ids.append(token)
        self.done = len(self.result.token_ids) == self.limit
        if token in self.stop_ids:
            self.done, self.result.stop_reason = True, "stop"
        elif (not self.rules or self.rules.is_text(token)) and self.stream.add(token):
            self.done, self.result.stop_reason = True, "text"
        return token
