"""What was left out of a user's texts, and why."""

from collections import defaultdict
from collections.abc import Iterable

from ngm_onnx.errors import NgmError
from ngm_onnx.text.secrets import up_to_a_secret

_NAMED_FOR_A_REASON = 10
_LONGEST_MESSAGE = 1000


class Unreadable(NgmError):
    """Refuses a file that the user named. In a folder, the file is skipped for `reason`."""

    def __init__(self, message: str, reason: str = "unreadable") -> None:
        super().__init__(up_to_a_secret(message)[:_LONGEST_MESSAGE])  # a message may quote the file
        self.reason = reason


class Skip(str):
    """A sentence that names what was left out. `reason` is the heading under which it is grouped."""

    reason: str

    def __new__(cls, sentence: str, reason: str = "") -> "Skip":
        skip = super().__new__(cls, sentence)
        skip.reason = reason
        return skip


def by_reason(skipped: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for skip in skipped:
        groups[skip.reason if isinstance(skip, Skip) else ""].append(skip)
    return dict(sorted(groups.items()))


def describe(skipped: Iterable[str]) -> str:
    """Each reason with its first few, so that many of one kind hide none of another."""
    lines = []
    for reason, skips in by_reason(skipped).items():
        lines.append(f"skipped, {reason}: {len(skips):,}")
        lines += ["  " + repr(skip)[1:-1] for skip in skips[:_NAMED_FOR_A_REASON]]
        if len(skips) > _NAMED_FOR_A_REASON:
            lines.append(f"  and {len(skips) - _NAMED_FOR_A_REASON:,} more")
    return "\n".join(lines)
