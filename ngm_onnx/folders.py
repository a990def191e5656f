"""The one rule for outputs.

An output appears whole or not at all. One that exists is replaced only with `force`, and never if it is an
input. In a folder, that replaces the files that we wrote, and no others.
"""

import glob
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ngm_onnx.errors import NgmError

StrPath = str | os.PathLike[str]

MARKER = ".ngm_onnx"
"""A file in each folder that we write. Its first line is the folder's kind: export, model or index.
Each further line names, as a JSON string, a file that we wrote there."""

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


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """One of a folder's JSON files; empty if there is none."""
    return read_json(folder / name) if (folder / name).exists() else {}


def check_output(output: Path, kind: str, *, force: bool, sources: Iterable[Path] = ()) -> None:
    """Refuse an output folder whose writing would lose something."""
    check_not_source(output, sources)
    if Path.cwd().is_relative_to(output.resolve()):
        raise NgmError(f"the output {output} is or holds the current folder, which cannot be replaced")
    if not os.path.lexists(output) or (output.is_dir() and not any(output.iterdir())):
        return
    if marker_lines(output)[:1] != [kind]:
        raise NgmError(
            f"{output} exists and is no {kind} folder that ngm_onnx wrote, so even --force leaves it; "
            "choose another with -o"
        )
    _check_free(output, force)


def check_file(output: StrPath | None, *, force: bool, sources: Iterable[Path] = ()) -> None:
    """Refuse an output file whose writing would lose something. Call it before the long work."""
    if output is not None:
        check_not_source(Path(output), sources)
        if Path(output).is_dir():
            raise NgmError(f"the output {output} is a folder; name a file")
        _check_free(Path(output), force)


def check_picture(output: StrPath, *, force: bool, sources: Iterable[Path] = ()) -> None:
    """As `check_file`, for a plot."""
    if Path(output).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise NgmError(f"the picture's name must end in .png, .svg or .pdf, and {output} does not")
    check_file(output, force=force, sources=sources)


@contextmanager
def new_folder(output: Path, kind: str, *, force: bool, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a hidden folder to fill. Its files go to `output` if all goes well."""
    sources = list(sources)
    check_output(output, kind, force=force, sources=sources)
    with _scratch_beside(output) as scratch:
        staged, target = scratch / "new", output.resolve()
        staged.mkdir()
        yield staged
        write_marker(staged, kind, _files_in(staged))
        check_output(output, kind, force=force, sources=sources)
        if target.exists():
            _replace_our_files(target, kind, staged, scratch / "old")
        else:
            staged.rename(target)


@contextmanager
def new_file(output: StrPath, *, force: bool) -> Iterator[Path]:
    """Yield a hidden path to write. It becomes `output` if all goes well."""
    with _scratch_beside(output := Path(output)) as scratch:
        yield scratch / output.name
        check_file(output, force=force)
        (scratch / output.name).replace(output)


def check_not_source(output: Path, sources: Iterable[Path]) -> None:
    """Refuse an output that is an input, or holds one."""
    for source in sources:
        # A Hub cache file is a link out of its folder, so both ends of it count.
        ends = (source.resolve(), source.absolute().parent.resolve() / source.name)
        if any(end.is_relative_to(output.resolve()) for end in ends if end.name != ".."):
            raise NgmError(f"the output {output} is or holds the source {source}; choose another")


def _check_free(output: Path, force: bool) -> None:
    if os.path.lexists(output) and not force:
        raise NgmError(f"{output} exists; use --force to replace it")


def _replace_our_files(target: Path, kind: str, staged: Path, aside: Path) -> None:
    """All old files leave before a new one comes, so that even a kill cannot mix the two.

    The user's files never move: anything in the hidden folder may be deleted.
    """
    new, present = _files_in(staged), _files_in(target)
    # A marker of version 0.1.0 has no list. There, only what is written again is known to be ours.
    listed = set(marker_lines(target)[1:])
    old = [name for name in present if (json.dumps(name) in listed if listed else name in new)]
    theirs = set(present) - set(old)
    for name in new:
        in_the_way = theirs.intersection(path.as_posix() for path in (Path(name), *Path(name).parents))
        if in_the_way or (target / name).is_dir():
            raise NgmError(f"{target / name} would replace a file that ngm_onnx did not write; move it away")
    write_marker(target, kind, sorted({*old, *new}))
    moves = [(target / name, aside / name) for name in old] + [(staged / name, target / name) for name in new]
    with ExitStack() as undo:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            undo.callback(source.rename(destination).rename, source)
        undo.pop_all()
    write_marker(target, kind, new)
    for folder in {(target / name).parent for name in old}:
        if not any(folder.iterdir()):
            folder.rmdir()


def _files_in(folder: Path) -> list[str]:
    """All but the marker, at any depth. A link counts as a file, and is not followed."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted({path.relative_to(folder).as_posix() for path in paths} - {MARKER})


def marker_lines(folder: Path) -> list[str]:
    """Empty if there is no marker."""
    marker = folder / MARKER
    return marker.read_text(encoding="utf-8", errors="replace").splitlines() if marker.is_file() else []


def write_marker(folder: Path, kind: str, names: Iterable[str]) -> None:
    (folder / MARKER).write_text("\n".join([kind, *map(json.dumps, names), ""]), encoding="utf-8")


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
