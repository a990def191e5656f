"""What an index holds, to compare it with another."""

from pathlib import Path

from ngm_onnx import Index


def documents_in(index):
    index = index if isinstance(index, Index) else Index(index)
    index.check()
    return [(name, ids.tolist()) for name, ids in index.each_document()]


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
