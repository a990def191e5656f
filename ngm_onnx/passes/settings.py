"""What can be set in the two memories. The command line reads this too, so it imports nothing heavy."""

from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any, ClassVar

from ngm_onnx.errors import NgmError

MAX_NGRAM = 64
GATES = ("relu", "signed", "none")
_MAX_MAGNITUDE = 1e6
_LARGEST_FEATURE = 21  # the log of the largest count
_NO_SHARE = -20  # log-odds


@dataclass(frozen=True)
class NgmSettings:
    layers: tuple[int, ...] | None = None
    """0-based. None stands for {1, L//2 - 1}."""
    ngrams: tuple[int, ...] = (2, 3)
    scale: float = 0.1
    gate: str = "relu"

    def __post_init__(self) -> None:
        if self.layers is not None:
            object.__setattr__(self, "layers", _integer_set("layers", self.layers))
        object.__setattr__(self, "ngrams", _integer_set("ngrams", self.ngrams))
        object.__setattr__(self, "scale", _number("scale", self.scale))
        if self.ngrams[0] < 1 or self.ngrams[-1] > MAX_NGRAM:
            raise NgmError(f"each n-gram size must be from 1 to {MAX_NGRAM}, not {list(self.ngrams)}")
        object.__setattr__(self, "gate", str(self.gate).lower())
        if self.gate not in GATES:
            raise NgmError(f"gate must be one of {', '.join(GATES)}, not {self.gate!r}")

    def layers_of(self, num_layers: int) -> tuple[int, ...]:
        """The chosen layers in a model of this depth."""
        return self.layers or tuple(sorted({min(1, num_layers - 1), max(num_layers // 2 - 1, 0)}))


@dataclass(frozen=True)
class CorpusWeights:
    """The ∞-gram paper's mixture. log(λ / (1 - λ)) is the sum of these weights, each times its feature."""

    uses_neighbours: ClassVar[bool] = False

    bias: float = -7.1
    length: float = 2.6
    """Times the log of the match's length."""
    count: float = 0.2
    """Times the log of its count."""
    sparse: float = 1.3
    """Times 1 if only one token follows it."""
    purity: float = 0.9
    """Times the sum of P∞², times the log of the number of continuations looked at."""
    confidence: float = -2.7
    """Times the model's largest probability."""
    agreement: float = 3.5
    """Times the sum of P∞ * P_model."""

    def __post_init__(self) -> None:
        for name, weight in asdict(self).items():
            object.__setattr__(self, name, _number(name, weight))

    @property
    def is_off(self) -> bool:
        """Whether λ is next to nothing even where every feature speaks for the corpus."""
        bias, *others = astuple(self)
        return bias + _LARGEST_FEATURE * sum(max(weight, 0) for weight in others) < _NO_SHARE


class Network(Enum):
    """Each has features and default weights of its own."""

    COUNTS = "counts"
    NEIGHBOURS = "neighbours"
    SPEECH = "speech"


@dataclass(frozen=True)
class ScorerWeights:
    """A network of one hidden layer. Each list has an entry for each hidden unit."""

    is_off: ClassVar[bool] = False

    hidden: dict[str, list[float]]
    """By the name of the feature."""
    bias: list[float]
    output: list[float]

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, dict):
            raise NgmError("hidden must be a table of features")
        for name, row in {"output": self.output, "bias": self.bias, **self.hidden}.items():
            if not (isinstance(row, list) and len(row) == len(self.output) > 0):
                raise NgmError(f"{name} must be a list with a number for each hidden unit")
            row[:] = (_number(name, weight) for weight in row)

    @property
    def uses_neighbours(self) -> bool:
        return "cosine" in self.hidden

    @property
    def network(self) -> Network:
        if "starts_word" in self.hidden:
            return Network.SPEECH
        return Network.NEIGHBOURS if self.uses_neighbours else Network.COUNTS


def checked_strength(strength: float) -> float:
    if (strength := _number("strength", strength)) < 0:
        raise NgmError(f"the strength must be 0 or more, not {strength}")
    return strength


def _integer_set(name: str, values: Any) -> tuple[int, ...]:
    items = list(values) if isinstance(values, Iterable) else []
    if not items or not all(isinstance(v, Integral) and not isinstance(v, bool) for v in items):
        raise NgmError(f"{name} must be a list of one or more whole numbers, not {values!r}")
    return tuple(sorted(set(map(int, items))))


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(float(value)) <= _MAX_MAGNITUDE:
        raise NgmError(f"{name} must be a finite number of at most a million in size, not {value!r}")
    return float(value)


CORPUS_OFF = CorpusWeights(bias=-1000.0)
