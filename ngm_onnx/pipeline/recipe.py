"""A recipe: the TOML file that holds the settings of the two memories."""

import tomllib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import tomli_w

from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError, check_format
from ngm_onnx.folders import StrPath, new_file
from ngm_onnx.passes.settings import CorpusWeights, NgmSettings, ScorerWeights

FORMAT = 2
"""It added [scorer]. A recipe without one is still written as format 1."""
MAX_RECIPE_BYTES = 2**16

_WEIGHTS = {"corpus": CorpusWeights, "scorer": ScorerWeights}


@dataclass(frozen=True)
class Recipe:
    """`ngm` is None to leave NGM out. `corpus` takes an index, unless it is switched off."""

    ngm: NgmSettings | None = field(default_factory=NgmSettings)
    corpus: ScorerWeights | CorpusWeights | None = None

    @classmethod
    def of(cls, memory: Memory, *, exactly: bool = False) -> "Recipe":
        """The one that made a transformed model. Unless `exactly`, default weights become today's."""
        corpus = memory.corpus or {}
        if not exactly and corpus.get("default_weights", corpus.get("weights") == asdict(CorpusWeights())):
            corpus = {}
        tables = {"ngm": memory.ngm or False, "corpus": corpus.get("weights"), "scorer": corpus.get("scorer")}
        return cls._from_toml({name: table for name, table in tables.items() if table is not None})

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
        check_format("it", content.pop("format", 1), FORMAT)
        _check_keys(content, ["ngm", "corpus", "scorer"], "the top level")
        if "corpus" in content and "scorer" in content:
            raise NgmError("[corpus] and [scorer] are two ways to weigh a corpus; keep one")
        ngm = None if content.get("ngm") is False else _table(NgmSettings, "ngm", content)
        weights = (_table(kind, name, content) for name, kind in _WEIGHTS.items() if name in content)
        return cls(ngm, next(weights, None))

    def write(self, path: StrPath, *, force: bool = False) -> None:
        with new_file(path, force=force) as staged:
            staged.write_text(self.to_toml(), encoding="utf-8")

    def to_toml(self) -> str:
        content = asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
        if has_scorer := isinstance(self.corpus, ScorerWeights):
            content["scorer"] = content.pop("corpus")
        return tomli_w.dumps({"format": FORMAT if has_scorer else 1, "ngm": False} | content)


def _table(kind: type, name: str, content: dict[str, Any]) -> Any:
    table = _check_keys(content.get(name, {}), [entry.name for entry in fields(kind)], f"[{name}]")
    try:
        return kind(**table)
    except TypeError as error:
        raise NgmError(f"[{name}] lacks a key: {error}") from error


def _check_keys(table: Any, known: list[str], place: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise NgmError(f"{place} must be a table")
    for key in table:
        if key not in known:
            raise NgmError(f"unknown key {key!r} in {place}, which takes {', '.join(known)}")
    return table
