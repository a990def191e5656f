"""The .gitignore rules that hold in a folder, whether or not it is a repository."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple


class _Rule(NamedTuple):
    folder: Path
    pattern: Any
    only_folders: bool


class Ignored(NamedTuple):
    """Judges an entry by itself, as git does on its way down: its folders have been let in already."""

    rules: tuple[_Rule, ...] = ()
    """From the weakest to the strongest."""

    @classmethod
    def above(cls, folder: Path) -> "Ignored":
        """The rules that a resolved folder inherits, from its repository's root down."""
        root = next((place for place in (folder, *folder.parents) if (place / ".git").exists()), folder)
        ignored = cls()
        for parent in reversed(folder.parents):
            if parent.is_relative_to(root):
                ignored = ignored.inside(parent)
        return ignored

    def inside(self, folder: Path) -> "Ignored":
        """These rules, and the folder's own."""
        from pathspec import GitIgnoreSpec

        rules = list(self.rules)
        for file in filter(Path.is_file, (folder / ".git/info/exclude", folder / ".gitignore")):
            for line in file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines():
                only_folders = line.rstrip().endswith("/")
                with contextlib.suppress(ValueError):  # to git, a malformed pattern matches nothing
                    spec = GitIgnoreSpec.from_lines([line.rstrip()[:-1] if only_folders else line])
                    rules += [_Rule(folder, p, only_folders) for p in spec.patterns if p.include is not None]
        return Ignored(tuple(rules))

    def excludes(self, path: Path, is_folder: bool) -> bool:
        for rule in reversed(self.rules):
            if is_folder or not rule.only_folders:
                found = rule.pattern.match_file("/".join(path.parts[len(rule.folder.parts) :]))
                # pathspec also matches all that lies under a match, and marks that with a group. Counted,
                # `!docs` would let in docs/a.log against `*.log`.
                if found and found.match.lastgroup is None:
                    return rule.pattern.include
        return False
