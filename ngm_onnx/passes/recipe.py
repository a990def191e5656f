"""The settings of the two memories, and the TOML file that holds them."""

import json
import tomllib
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath

FORMAT = 1
MAX_NGRAM = 64
MAX_RECIPE_BYTES = 2**16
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
    """log(λ / (1 - λ)) is the sum of these weights, each times its feature. With no match, λ is 0."""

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


@dataclass(frozen=True)
class Recipe:
    """`ngm` is None to leave NGM out. `corpus` takes an index, unless it is switched off."""

    ngm: NgmSettings | None = field(default_factory=NgmSettings)
    corpus: CorpusWeights | None = None

    @classmethod
    def read(cls, path: StrPath) -> "Recipe":
        try:
            if Path(path).stat().st_size > MAX_RECIPE_BYTES:
                raise NgmError(f"a recipe may have at most {MAX_RECIPE_BYTES:,} bytes")
            return cls._from_toml(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
        except UnicodeDecodeError as error:
            raise NgmError(f"recipe {path}: byte {error.start} is not UTF-8; save it as UTF-8") from error
        except (NgmError, OSError, ValueError, OverflowError, RecursionError) as error:
            raise NgmError(f"recipe {path}: {error}") from error

    @classmethod
    def _from_toml(cls, content: dict[str, Any]) -> "Recipe":
        if not content:
            raise NgmError("it is empty")
        if (version := content.pop("format", FORMAT)) != FORMAT:
            raise NgmError(f"it has format {version!r}, and this ngm_onnx reads format {FORMAT}")
        _check_keys(content, cls, "the top level")
        ngm, corpus = content.get("ngm", {}), content.get("corpus")
        return cls(
            None if ngm is False else NgmSettings(**_check_keys(ngm, NgmSettings, "[ngm]")),
            None if corpus is None else CorpusWeights(**_check_keys(corpus, CorpusWeights, "[corpus]")),
        )

    def to_toml(self) -> str:
        lines = [f"format = {FORMAT}"] + ["ngm = false"] * (self.ngm is None)
        for name, section in asdict(self).items():
            if section is not None:
                lines += ["", f"[{name}]"]
                lines += [
                    f"{key} = {json.dumps(value)}" for key, value in section.items() if value is not None
                ]
        return "\n".join(lines) + "\n"


def _check_keys(table: Any, settings: type, place: str) -> dict[str, Any]:
    known = [entry.name for entry in fields(settings)]
    if not isinstance(table, dict):
        raise NgmError(f"{place} must be a table")
    for key in table:
        if key not in known:
            raise NgmError(f"unknown key {key!r} in {place}, which takes {', '.join(known)}")
    return table


def _integer_set(name: str, values: Any) -> tuple[int, ...]:
    items = list(values) if isinstance(values, Iterable) else []
    if not items or not all(isinstance(v, Integral) and not isinstance(v, bool) for v in items):
        raise NgmError(f"{name} must be a list of one or more whole numbers, not {values!r}")
    return tuple(sorted(set(map(int, items))))


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(float(value)) <= _MAX_MAGNITUDE:
        raise NgmError(f"{name} must be a finite number of at most a million in size, not {value!r}")
    return float(value)
