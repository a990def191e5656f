"""Which files to read: each that the user names, and those in a folder that are fit to be passed on."""

import os
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ngm_onnx.errors import NgmError
from ngm_onnx.folders import MARKER
from ngm_onnx.text.gitignore import Ignored
from ngm_onnx.text.secrets import is_named_like_credentials
from ngm_onnx.text.skips import Skip


class Source(NamedTuple):
    path: Path
    named: bool
    """By the user, and not found in a folder."""


def find_files(roots: Sequence[Path], skipped: list[str]) -> list[Source]:
    """Each file once, however many ways lead to it."""
    if missing := [str(root) for root in roots if not root.exists()]:
        raise NgmError(f"no such file or folder: {', '.join(missing)}")
    named: dict[Path, Path] = {}
    for root in roots:
        named.setdefault(root.resolve(), root)
    sources: dict[object, Source] = {}
    for real, root in named.items():
        if not root.is_dir():
            sources[_identity(root)] = Source(root, named=True)
            continue
        for found in _Walk(root, real, named).under(Path(), Ignored.above(real)):
            if isinstance(found, Skip):
                skipped.append(found)
            else:
                sources.setdefault(_identity(found), Source(found, named=False))
    return list(sources.values())


def _identity(file: Path) -> object:
    status = file.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else file.resolve()


class _Walk(NamedTuple):
    root: Path
    real_root: Path
    named: Container[Path]
    """These are read in their own turn."""

    def under(self, folder: Path, ignored: Ignored) -> Iterator[Path | Skip]:
        """`folder` is relative to the root."""
        try:
            ignored = ignored.inside(self.real_root / folder)
            names = sorted(path.name for path in (self.root / folder).iterdir())
        except OSError as error:
            yield Skip(f"cannot read {self.root / folder}: {error}", "unreadable")
            return
        for entry in (folder / name for name in names):
            target = Path(os.path.realpath(self.root / entry))
            if target in self.named and target != self.real_root:
                continue
            if skip := self._objection(entry, target, ignored):
                yield skip
            elif (self.root / entry).is_dir():
                yield from self.under(entry, ignored)
            else:
                yield self.root / entry

    def _objection(self, entry: Path, target: Path, ignored: Ignored) -> Skip | None:
        path, real = self.root / entry, self.real_root / entry
        if entry.name.startswith("."):
            return Skip(f"{path} is hidden", "hidden")
        # No link is followed. What lies inside the folder is judged where it lies.
        if not target.is_relative_to(self.real_root):
            return Skip(f"{path} is a link that leaves the folder", "link")
        if target != real or path.is_symlink():
            return Skip(f"{path} is a link to {target.relative_to(self.real_root)}", "link")
        if ignored.excludes(real, path.is_dir()):
            return Skip(f"{path} is ignored by git", "git-ignored")
        if path.is_dir():
            is_generated = entry.name in ("__pycache__", "node_modules") or any(
                os.path.lexists(path / name) for name in (MARKER, "pyvenv.cfg")
            )
            return Skip(f"{path} holds generated files", "generated") if is_generated else None
        if not path.is_file():
            return Skip(f"{path} is no regular file", "not text")
        if is_named_like_credentials(entry):
            return Skip(f"{path} is named like credentials", "credentials")
        return None
