"""Progress bars: on stderr, and only for work that takes long enough to need one."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(
    label: str, items: Iterable[Any] | None = None, *, total: int | None = None, unit: str = "it"
) -> "tqdm[Any]":
    """A bar over `items`, or one to `update` by hand. A log file gets a line now and then."""
    return tqdm(
        items,
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit != "it",
        delay=1,
        leave=False,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    )
