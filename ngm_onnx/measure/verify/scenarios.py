"""The ways in which hosts feed a decoder. Whichever is used, each row must get what it gets alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ngm_onnx.runtime.feeds import Encoded
from ngm_onnx.runtime.runner import Runner

LENGTH = 31
ROWS = (slice(0, LENGTH), slice(11, 24), slice(26, LENGTH))
"""The sequences that are run, as parts of one text."""

Values = dict[str, np.ndarray]
"""`logits` and the probes, each [tokens, size]: the rows' real tokens, one row after the other."""


@dataclass(frozen=True)
class Scenario:
    name: str
    rows: int
    later_steps: Sequence[int] = ()
    """The sizes of the steps that follow the prompt."""
    needs_cache: bool = False

    def is_beyond(self, runner: Runner) -> bool:
        """Whether the graph itself shows that it need not manage this. Any other failure is a fault."""
        if self.rows > 1:
            return runner.padding_side is None
        return max(self.later_steps, default=1) > 1 and not runner.can_split

    def run(
        self, runner: Runner, rows: Sequence[np.ndarray], outputs: Sequence[str], side: str, encoded: Encoded
    ) -> Values:
        """`rows` are ids or embeddings. Prompts are padded on `side`, with a real token."""
        fitting = int(np.searchsorted(np.cumsum(self.later_steps), len(rows[0])))
        steps = self.later_steps[:fitting] if runner.layout.tensors else ()
        rows, later = rows[: self.rows], sum(steps)
        lengths = np.array([len(row) for row in rows])
        width = lengths.max() - later
        prompts = np.arange(width) < (lengths - later)[:, None]
        mask = np.pad(prompts[:, :: -1 if side == "left" else 1], [(0, 0), (0, later)], constant_values=True)
        tokens = np.broadcast_to(rows[0][1], (*mask.shape, *rows[0].shape[1:])).copy()
        tokens[mask] = np.concatenate(rows)
        encoded = {name: array.repeat(len(rows), 0) for name, array in encoded.items()}
        decoding, results = runner.start(mask.shape[1], len(rows), outputs, encoded), []
        for size in (width, *steps):
            new = slice(decoding.length, decoding.length + size)
            step = {"logits": decoding.step(tokens[:, new], mask[:, new])} | decoding.outputs
            # Some models keep their stream in two dimensions.
            results.append({name: value.reshape(len(rows), size, -1) for name, value in step.items()})
        return {name: np.concatenate([step[name] for step in results], 1)[mask] for name in results[0]}


PREFILL = Scenario("prefill", 1)
SCENARIOS = (
    PREFILL,
    # Sizes come back after others, since CUDA then replays a graph that it captured before them.
    Scenario("chunked prefill", 1, (1, 1, 9, 1, 3, 3, 2, 3, 1), needs_cache=True),
    Scenario("cached decoding", 1, (1,) * (LENGTH - 1), needs_cache=True),
    Scenario("padded batch", len(ROWS), (1,) * 4),
)
