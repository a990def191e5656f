"""How Optimum and transformers.js name the graphs of one model: a part, and then a precision."""

import re
from pathlib import Path
from typing import NamedTuple

WHOLE, MERGED = "model", "decoder_model_merged"
FIRST_STEP, LATER_STEPS, ENCODER = "decoder_model", "decoder_with_past_model", "encoder_model"
DECODERS = (WHOLE, MERGED, FIRST_STEP, LATER_STEPS)
"""The one that a folder stands for comes first."""

_HALVES = re.compile(f"({MERGED}|{FIRST_STEP}|{LATER_STEPS}|{ENCODER})(?![a-z0-9])")
# Any name that starts like a half is one. A whole model's is too plain for that: model_old may be another.
_PRECISION = re.compile(r"(_(b?fp?\d+|q?u?int\d+|bnb4|q\d(f16)?|O\d|avx\w+|arm64|quantized|optimized))*$")


class Name(NamedTuple):
    part: str
    precision: str
    """Such as _q4; empty for the export as it was made."""

    @classmethod
    def of(cls, graph: Path) -> "Name":
        part = half[0] if (half := _HALVES.match(graph.stem)) else _PRECISION.sub("", graph.stem, count=1)
        return cls(part, graph.stem.removeprefix(part))

    @property
    def partner(self) -> "Name | None":
        """The other half of a decoder that is split in two."""
        other = {FIRST_STEP: LATER_STEPS, LATER_STEPS: FIRST_STEP}.get(self.part)
        return Name(other, self.precision) if other else None

    def is_form_of(self, other: "Name") -> bool:
        return self.part == other.part or {self.part, other.part} <= {*DECODERS}

    @property
    def rank(self) -> tuple[int, str]:
        return DECODERS.index(self.part) if self.part in DECODERS else len(DECODERS), self.precision
