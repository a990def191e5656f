"""What `verify` returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Comparison:
    """One way of feeding the model, in one runtime. Errors are in log-probabilities, unless relative."""

    runtime: str
    scenario: str
    error: float
    """The largest difference from the yardstick."""
    kl: float
    top1: float
    base_error: float
    """The same for the base model, against its own yardstick."""
    effect: float
    """The largest difference between the model and its base."""
    term_error: float | None
    """Of NGM's injected term against the formula, relative to the term's largest entry."""
    mix_error: float | None
    """Of what the corpus and the terms add, against their definitions."""
    ok: bool
    graph: str
    """Its file's name."""


@dataclass
class Verification:
    reference: str | None = None
    """The PyTorch model that was the yardstick. With none, that is the model's own single pass."""
    comparisons: list[Comparison] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failures
