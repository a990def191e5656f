"""Decide how many guessed tokens a step should verify, from their odds and from what steps cost here."""

import numpy as np

from ngm_onnx.generation.guessing import Guess, Guesser, spell

MAX_DRAFT = 16

# Costs and gains are in plain steps: those with no draft.
_JUMP, _SLOPE = 0.05, 0.13  # until steps have been timed
_LEAST_SLOPE = 0.005
_KEPT_AT_RESTART = 0.75  # of the fit; the rest is doubt, or one slow spell could end all drafts
_TRUST_IN_PRIOR = 0.5  # in steps
_TYPICAL_DRAFT = 4  # tokens; the prior on the slope weighs as much as a step that drafts so many
_INTERRUPTED = 2  # a step that takes this many times its due says nothing about the model
_MEMORY = 0.97  # how much of the evidence on costs and gains is kept at each step
_STEPS_A_FIT = 4  # a fit takes 0.1 ms, which is 2% of a small model's step
_FIRST_TOKENS, _FIRST_COST = 3.0, 2.0  # the pace that a sequence is assumed to start at
_ALLOWANCE = 0.01  # of each step may be lost on trying drafts
_MOST_SAVED = 10.0  # so that early gains do not pay for a long run of losses
# Costs are measured against plain steps, so the longer there was none, the more a draft must gain.
_HURDLE_PER_STEP, _HIGHEST_HURDLE = 0.02, 0.3


class StepCosts:
    """A running fit of a step's seconds to base * (1 + jump * [any draft] + slope * drafted tokens)."""

    def __init__(self) -> None:
        self.jump, self.slope = _JUMP, _SLOPE
        self.restart()

    def restart(self) -> None:
        """A new context has a new base. The fit so far becomes the prior."""
        self.jump = _JUMP + _KEPT_AT_RESTART * (self.jump - _JUMP)
        self.slope = _SLOPE + _KEPT_AT_RESTART * (self.slope - _SLOPE)
        # The unknowns are base, base * jump and base * slope. Each row is 0 where they agree with the prior.
        ties = np.array([[-self.jump, 1, 0], [-self.slope, 0, 1]]) * [[1], [_TYPICAL_DRAFT]]
        self._prior = _TRUST_IN_PRIOR * ties.T @ ties
        self._squares, self._sums, self._base = np.zeros((3, 3)), np.zeros(3), 0.0
        self._unfitted: list[tuple[float, ...]] = []

    def of(self, drafted: int) -> float:
        """In plain steps."""
        return 1 + self.jump * (drafted > 0) + self.slope * drafted

    def observe(self, drafted: int, seconds: float) -> None:
        if self._base:
            seconds = min(seconds, _INTERRUPTED * self._base * self.of(drafted))
        self._unfitted.append((1.0, drafted > 0, drafted, seconds))
        if len(self._unfitted) == _STEPS_A_FIT:
            self._fit(np.array(self._unfitted))
            self._unfitted = []

    def _fit(self, steps: np.ndarray) -> None:
        kept, products = _MEMORY ** len(steps), steps[:, :3].T @ steps
        self._squares = kept * self._squares + products[:, :3]
        self._sums = kept * self._sums + products[:, 3]
        base, jump, slope = np.linalg.solve(self._squares + self._prior, self._sums).tolist()
        if base > 0:
            self._base, self.jump = base, min(max(jump / base, 0), 1)
            self.slope = min(max(slope / base, _LEAST_SLOPE), 1)


class Drafter:
    """Drafts for one sequence at a time, and learns from each."""

    def __init__(self, guesser: Guesser) -> None:
        self.guesser, self._costs = guesser, StepCosts()
        self.start([])

    def start(self, ids: list[int], free: int = 0) -> None:
        """A plain step has room for `free` guesses, if it would otherwise be filled up."""
        self._free = free
        self._context, self._tokens, self._cost = spell(ids), _FIRST_TOKENS, _FIRST_COST
        self._guesses: list[Guess] = []
        self._since_plain, self._saved = 0, 0.0
        """Steps since one had no draft; and the plain steps that drafts have lately saved, or lost."""
        self._costs.restart()

    def propose(self, most: int) -> list[int]:
        """The draft whose expected tokens exceed by most what its time would yield at the recent pace."""
        context, self._guesses = self._context, []
        recent_loss = max(-self._saved, 0)
        pace = self._tokens / self._cost + recent_loss  # time is dearer while drafts lose it
        token_price, gain = pace * self._costs.slope, -pace * self._costs.jump
        best_gain, best_length = min(_HURDLE_PER_STEP * self._since_plain, _HIGHEST_HURDLE), self._free
        all_right = 1.0  # the chance that every guess so far is
        while len(self._guesses) < min(most, MAX_DRAFT) and (guess := self.guesser.best(context)):
            self._guesses.append(guess)
            all_right *= guess.probability
            if all_right < token_price:
                break
            if len(self._guesses) > self._free:
                gain += all_right - token_price
            if gain > best_gain:
                best_gain, best_length = gain, len(self._guesses)
            context += chr(guess.token)
        return [guess.token for guess in self._guesses[:best_length]]

    def observe(self, drafted: int, tokens: list[int], seconds: float) -> None:
        """A step that verified so many `drafted` tokens gave `tokens`."""
        for guess, token in zip(self._guesses, tokens, strict=False):
            self.guesser.learn(guess, token)
        self._context += spell(tokens)
        drafted = max(drafted - self._free, 0)
        self._since_plain = self._since_plain + 1 if drafted else 0
        self._costs.observe(drafted, seconds)
        gained = max(len(tokens) - self._free, 1) - self._costs.of(drafted)
        self._saved = min(self._saved + gained + _ALLOWANCE, _MOST_SAVED)
        self._tokens = _MEMORY * self._tokens + len(tokens)
        self._cost = _MEMORY * self._cost + self._costs.of(drafted)
