"""Changing an index's folder: one writer at a time, and in one step.

Shards are written first, under names that no manifest lists. Replacing the manifest is the change. Only then
is anything deleted. A new index grows in a hidden folder beside its place, and is renamed.
"""

import glob
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ngm_onnx.corpus import layout
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import MARKER, check_output, marker_lines, write_marker

_LOCK = ".lock"
_SCRATCH = ".partial-"
_OUR_FILES = (layout.MANIFEST, layout.TOKENIZER, layout.SHARDS)


class Store:
    """An index's folder, while we hold its lock."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._shards = folder, folder / layout.SHARDS
        self._shards.mkdir(parents=True, exist_ok=True)
        for left in self._shards.glob(_SCRATCH + "*"):
            shutil.rmtree(left, ignore_errors=True)
        self.scratch = self._shards / (_SCRATCH + uuid.uuid4().hex)
        self.scratch.mkdir()

    def manifest(self) -> layout.Manifest | None:
        """None if there is none that can be read."""
        try:
            return layout.Manifest.read(self.folder)
        except NgmError:
            return None

    def commit(self, manifest: layout.Manifest) -> None:
        """Make the index this one. Its shards are in place, and its tokenizer is in `scratch`."""
        earlier = self.manifest()
        if not earlier or earlier.shards != manifest.shards:
            self._drop_keys()
        tokenizer = (self.scratch / layout.TOKENIZER).replace(manifest.incoming_tokenizer(self.folder))
        manifest.write(staged := self.scratch / layout.MANIFEST)
        if earlier:  # so that even a power cut cannot lose both indexes
            new = set(manifest.shards) - set(earlier.shards)
            _flush(staged, tokenizer, *(layout.shard_path(self.folder, name) for name in new), self._shards)
        staged.replace(self.folder / layout.MANIFEST)
        if earlier:
            _flush(self.folder)
        self.tidy(manifest)

    def tidy(self, manifest: layout.Manifest) -> None:
        """Delete all of ours that is no part of this index, and so finish whatever a kill cut short."""
        if (incoming := manifest.incoming_tokenizer(self.folder)).exists():
            incoming.replace(self.folder / layout.TOKENIZER)
        listed = {layout.shard_path(self.folder, name) for name in manifest.shards}
        for path in (*layout.shard_files(self.folder), *self._shards.glob("tokenizer-*.json")):
            if path not in listed:
                path.unlink()
        # A first build that was killed leaves the former, and one of an earlier release the latter.
        staged = _staging(self.folder) / layout.KIND
        for left in (staged, *self.folder.parent.glob(glob.escape(f".{self.folder.name}") + _SCRATCH + "*")):
            shutil.rmtree(left, ignore_errors=True)
        write_marker(self.scratch, layout.KIND, _OUR_FILES)
        if manifest.version > 1 and marker_lines(self.folder) != marker_lines(self.scratch):
            for name in layout.FORMAT_1_FILES.values():
                (self.folder / name).unlink(missing_ok=True)
            (self.scratch / MARKER).replace(self.folder / MARKER)

    def unlisted_shards(self) -> set[str]:
        listed = manifest.shards if (manifest := self.manifest()) else ()
        return {path.stem for path in layout.shard_files(self.folder)} - set(listed)

    def _drop_keys(self) -> None:
        """They tell of the earlier text. Each folder leaves in one step, so that none is ever half there."""
        for keys in self.folder.glob(layout.KEYS + "[0-9a-f]" * 16):
            shutil.rmtree(keys.rename(self.scratch / keys.name))


def check_new(output: Path, force: bool, sources: list[Path]) -> None:
    """A folder in which the first build never finished is no index yet, and needs no `force`."""
    is_unfinished = marker_lines(output)[:1] == [layout.KIND] and not (output / layout.MANIFEST).exists()
    check_output(output, layout.KIND, force=force or is_unfinished, sources=sources)


@contextmanager
def existing(folder: Path) -> Iterator[Store]:
    layout.Manifest.read(folder)  # before anything is written there
    with _writing(folder), _locked(folder.resolve(), folder), _opened(folder.resolve()) as store:
        yield store


@contextmanager
def creating(output: Path, force: bool, sources: list[Path]) -> Iterator[Store]:
    """For a build, which replaces any index that is there."""
    check_new(output, force, sources)
    folder, staging = output.resolve(), _staging(output.resolve())
    with _writing(output), ExitStack() as stack:
        if not folder.exists():
            stack.enter_context(_staged(staging, output))
        if folder.exists():  # perhaps only since we began to wait
            check_new(output, force, sources)
            if not marker_lines(folder):
                write_marker(folder, layout.KIND, _OUR_FILES)
            stack.enter_context(_locked(folder, output))
            check_new(output, force, sources)
            yield stack.enter_context(_opened(folder))
        else:
            with _opened(staging / layout.KIND) as store:
                yield store
            store.folder.rename(folder)


def _staging(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.building")


@contextmanager
def _staged(staging: Path, output: Path) -> Iterator[None]:
    """Hold the hidden folder, and take it away afterwards unless it has shards to go on from."""
    with _locked(staging, output):
        try:
            yield
        finally:
            if not layout.shard_files(staging / layout.KIND):
                shutil.rmtree(staging / layout.KIND, ignore_errors=True)
                with suppress(OSError):  # another writer may be on its way in
                    (staging / _LOCK).unlink()
                    staging.rmdir()


@contextmanager
def _opened(folder: Path) -> Iterator[Store]:
    store = Store(folder)
    try:
        yield store
    except BaseException:
        if store.unlisted_shards():
            logging.getLogger(__name__).warning(
                "the finished shards are kept for the next run, in %s", folder
            )
        raise
    finally:
        shutil.rmtree(store.scratch, ignore_errors=True)


@contextmanager
def _locked(folder: Path, output: Path) -> Iterator[None]:
    """The system frees the lock when its holder dies."""
    lock, is_waiting = FileLock(folder / _LOCK), False
    while not lock.is_locked:
        try:
            lock.acquire(blocking=is_waiting)
        except Timeout:
            logging.getLogger(__name__).warning("waiting for another command that is changing %s", output)
            is_waiting = True
        except FileNotFoundError:  # a hidden folder left with its last holder
            folder.mkdir(exist_ok=True)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NgmError(f"cannot write {output}: {error}") from error


def _flush(*paths: Path) -> None:
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
