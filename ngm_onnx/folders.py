"""Outputs that appear whole or not at all, and never take the place of someone else's files."""

import glob
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ngm_onnx.errors import NgmError

StrPath = str | os.PathLike[str]

MARKER = ".ngm_onnx"
"""A file in each folder that we write. It holds the folder's kind: export, model or index."""

_ABANDONED_AFTER_SECONDS = 3600


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise NgmError(f"cannot read {path} as UTF-8 JSON: {error}") from error
    if not isinstance(content, dict):
        raise NgmError(f"{path} does not hold a JSON object")
    return content


def check_output(output: Path, kind: str, *, force: bool, sources: Iterable[Path] = ()) -> None:
    """Refuse an output folder whose writing would lose something."""
    for source in sources:
        # A Hub cache file is a link out of its folder, so both ends of it count.
        ends = (source.resolve(), source.absolute().parent.resolve() / source.name)
        if any(end.is_relative_to(output.resolve()) for end in ends if end.name != ".."):
            raise NgmError(f"the output {output} is or holds the source {source}; choose another with -o")
    if Path.cwd().is_relative_to(output.resolve()):
        raise NgmError(f"the output {output} is or holds the current folder, which cannot be replaced")
    if not os.path.lexists(output) or (output.is_dir() and not any(output.iterdir())):
        return
    marker = output / MARKER
    if not (marker.is_file() and marker.read_bytes().strip() == kind.encode()):
        raise NgmError(
            f"{output} exists and is no {kind} folder that ngm_onnx wrote, so even --force leaves it; "
            "choose another with -o"
        )
    if not force:
        raise NgmError(f"{output} exists; use --force to replace it")


@contextmanager
def new_folder(
    output: Path, kind: str, *, force: bool, sources: Iterable[Path] = (), size: int = 0
) -> Iterator[Path]:
    """Yield a hidden folder to fill with about `size` bytes. It becomes `output` if the block succeeds."""
    sources = list(sources)
    check_output(output, kind, force=force, sources=sources)
    with _scratch_beside(output) as scratch:
        if size > (free := shutil.disk_usage(scratch).free):
            raise NgmError(
                f"not enough disk space for {output}: {size / 1e6:,.0f} MB needed, {free / 1e6:,.0f} MB free"
            )
        staged, target = scratch / "new", output.resolve()
        staged.mkdir()
        yield staged
        (staged / MARKER).write_text(kind + "\n")
        check_output(output, kind, force=force, sources=sources)
        try:
            if target.exists():
                target.rename(scratch / "old")
            staged.rename(target)
        finally:
            if not target.exists() and (scratch / "old").exists():
                (scratch / "old").rename(target)


@contextmanager
def new_file(output: Path) -> Iterator[Path]:
    """Yield a hidden path to write. It becomes `output` if the block succeeds."""
    with _scratch_beside(output) as scratch:
        yield scratch / output.name
        (scratch / output.name).replace(output)


@contextmanager
def _scratch_beside(output: Path) -> Iterator[Path]:
    target = output.resolve()
    prefix = f".{target.name}.partial-"
    scratch = target.with_name(prefix + uuid.uuid4().hex[:8])
    try:
        # A killed run cannot clean up after itself. A recent folder may belong to one that still runs.
        for left in target.parent.glob(glob.escape(prefix) + "*"):
            if time.time() - left.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(left, ignore_errors=True)
        scratch.mkdir(parents=True)
        yield scratch
    except OSError as error:
        raise NgmError(f"cannot write {output}: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
