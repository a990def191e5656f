"""A recipe: the TOML file that holds the settings of the two memories."""

import tomllib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import tomli_w

from ngm_onnx.errors import NgmError, check_format
from ngm_onnx.folders import StrPath
from ngm_onnx.passes.settings import CorpusWeights, NgmSettings

FORMAT = 1
MAX_RECIPE_BYTES = 2**16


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
        check_format("it", content.pop("format", 1), FORMAT)
        _check_keys(content, cls, "the top level")
        ngm, corpus = content.get("ngm", {}), content.get("corpus")
        return cls(
            None if ngm is False else NgmSettings(**_check_keys(ngm, NgmSettings, "[ngm]")),
            None if corpus is None else CorpusWeights(**_check_keys(corpus, CorpusWeights, "[corpus]")),
        )

    def to_toml(self) -> str:
        content = asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
        return tomli_w.dumps({"format": FORMAT, "ngm": False} | content)


def _check_keys(table: Any, settings: type, place: str) -> dict[str, Any]:
    known = [entry.name for entry in fields(settings)]
    if not isinstance(table, dict):
        raise NgmError(f"{place} must be a table")
    for key in table:
        if key not in known:
            raise NgmError(f"unknown key {key!r} in {place}, which takes {', '.join(known)}")
    return table
