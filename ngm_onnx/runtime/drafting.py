"""Decide how many guessed tokens a step should verify, from their odds and from what steps cost here."""

import numpy as np

from ngm_onnx.runtime.guessing import Guess, Guesser, spell

MAX_DRAFT = 16

_JUMP, _SLOPE = 0.05, 0.08  # until steps have been timed
_MEMORY = 0.97  # how much of the evidence on costs and gains is kept at each step
_ALLOWANCE = 0.01  # of each step may be lost on trying drafts
_CAUTION, _CREDIT = 1.0, 10.0
_TRUST_IN_PRIOR = 0.5  # in steps


class StepCosts:
    """A running fit of a step's seconds to base * (1 + jump * [any draft] + slope * drafted tokens)."""

    def __init__(self) -> None:
        self.jump, self.slope = _JUMP, _SLOPE
        self.restart()

    def restart(self) -> None:
        """A new context has a new base. The prior keeps some doubt, or a slow spell could end all drafts."""
        self.jump, self.slope = 0.75 * self.jump + 0.25 * _JUMP, 0.75 * self.slope + 0.25 * _SLOPE
        ties = np.array([[-self.jump, 1, 0], [-4 * self.slope, 0, 4]])
        self._prior = _TRUST_IN_PRIOR * ties.T @ ties
        self._squares, self._sums, self._base = np.zeros((3, 3)), np.zeros(3), 0.0

    def of(self, drafted: int) -> float:
        """In plain steps."""
        return 1 + self.jump * (drafted > 0) + self.slope * drafted

    def observe(self, drafted: int, seconds: float) -> None:
        if self._base:  # an interruption says nothing about the model
            seconds = min(seconds, 2 * self._base * self.of(drafted))
        row = np.array([1.0, drafted > 0, drafted])
        self._squares = _MEMORY * self._squares + row * row[:, None]
        self._sums = _MEMORY * self._sums + row * seconds
        base, jump, slope = np.linalg.solve(self._squares + self._prior, self._sums).tolist()
        if base > 0:
            self._base, self.jump, self.slope = (
                base,
                min(max(jump / base, 0), 1),
                min(max(slope / base, 0.005), 1),
            )


class Drafter:
    """Drafts for one sequence at a time, and learns from each."""

    def __init__(self, guesser: Guesser) -> None:
        self.guesser, self._costs = guesser, StepCosts()
        self.start([])

    def start(self, ids: list[int]) -> None:
        self._context, self._tokens, self._cost = spell(ids), 3.0, 2.0
        self._guesses: list[Guess] = []
        self._since_plain, self._saved = 0, 0.0
        """Steps since one had no draft; and the plain steps that drafts have lately saved, or lost."""
        self._costs.restart()

    def propose(self, most: int) -> list[int]:
        """The draft whose expected tokens exceed by most what its time would yield at the recent pace."""
        context, self._guesses = self._context, []
        pace = self._tokens / self._cost + _CAUTION * max(-self._saved, 0)  # dearer while drafts lose
        reached, gain, best_length = 1.0, -pace * self._costs.jump, 0
        # Costs are measured against plain steps, so the longer there was none, the more a draft must gain.
        best_gain = min(0.02 * self._since_plain, 0.3)
        while len(self._guesses) < min(most, MAX_DRAFT) and (guess := self.guesser.best(context)):
            self._guesses.append(guess)
            reached *= guess.probability
            if reached < pace * self._costs.slope:
                break
            gain += reached - pace * self._costs.slope
            if gain > best_gain:
                best_gain, best_length = gain, len(self._guesses)
            context += chr(guess.token)
        return [guess.token for guess in self._guesses[:best_length]]

    def observe(self, drafted: int, tokens: list[int], seconds: float) -> None:
        """A step that verified so many `drafted` tokens gave `tokens`."""
        for guess, token in zip(self._guesses, tokens, strict=False):
            self.guesser.learn(guess, token)
        self._context += spell(tokens)
        self._since_plain = self._since_plain + 1 if drafted else 0
        self._costs.observe(drafted, seconds)
        self._saved = min(self._saved + len(tokens) - self._costs.of(drafted) + _ALLOWANCE, _CREDIT)
        self._tokens = _MEMORY * self._tokens + len(tokens)
        self._cost = _MEMORY * self._cost + self._costs.of(drafted)
