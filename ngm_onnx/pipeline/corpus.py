"""From what `--corpus` names to one index in the model's own ids."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ngm_onnx.corpus import layout, neighbours
from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.pruning import choose_passages, stretches
from ngm_onnx.corpus.retokenize import in_ids_of, temporary_index
from ngm_onnx.corpus.tables import Plan, Tables
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import marker_lines
from ngm_onnx.passes.stored_corpus import digest

_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*([kmg]i?)?b?\s*", re.IGNORECASE)
_LEAST_BYTES_A_TOKEN = 10
_NEIGHBOUR_BYTES_A_TOKEN = neighbours.DIMENSIONS + 4 + 4 * neighbours.DIMENSIONS / neighbours.PAGE
_MARGIN = 0.98


def is_index(path: Path) -> bool:
    """Also if it is damaged, so that its files are never read as texts."""
    is_marked = marker_lines(path)[:1] == [layout.KIND]
    holds_shards = (path / layout.FORMAT_1_FILES["order"]).is_file() or any(layout.shard_files(path))
    return is_marked or (holds_shards and (path / layout.MANIFEST).is_file())


def open_corpus(paths: list[Path], model: Path, fields: Sequence[str] | None, temporary: ExitStack) -> Index:
    """Indexes, and texts that are indexed on the way. What is made lasts as long as `temporary`."""
    indexes = [
        temporary.enter_context(in_ids_of(model, Index(path)))
        for path in dict.fromkeys(filter(is_index, paths))
    ]
    if texts := [path for path in paths if not is_index(path)]:
        from ngm_onnx.corpus.build import build_index  # it needs the 'index' extra

        scratch = temporary.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        indexes.append(build_index(texts, model, Path(scratch, "index"), fields=fields))
    elif fields:
        raise NgmError("--field is for texts, and the corpus is an index already")
    if len(indexes) == 1:
        return indexes[0]
    return temporary.enter_context(
        temporary_index((each for index in indexes for each in index.each_document()), model)
    )


def pruned(
    index: Index, size: int | str, plan: Plan, with_neighbours: bool, temporary: ExitStack, per_id: int = 0
) -> tuple[Index, Tables]:
    """As much of the corpus as gives tables of at most `size` bytes, or of a size such as 200MB.

    `per_id` more bytes are kept free for each token of the vocabulary.
    """
    fixed = _fixed_bytes(with_neighbours) + per_id * index.vocab_size
    budget, extra = _bytes(size), _NEIGHBOUR_BYTES_A_TOKEN * with_neighbours
    tokens = int(budget / (_LEAST_BYTES_A_TOKEN + extra))
    while tokens > 1:
        part = index
        if tokens < index.num_tokens:
            part = temporary.enter_context(
                temporary_index(stretches(index, choose_passages(index, tokens)), index.tokenizer_file)
            )
        tables = Tables.of(part, plan)
        needed = tables.nbytes + extra * part.num_tokens + fixed
        if needed <= budget:
            return part, tables
        del tables  # before the next are built
        tokens = int(part.num_tokens * budget / needed * _MARGIN)
    least = 4 * index.vocab_size + fixed
    raise NgmError(f"{size} is too small for any corpus: the tables take {least:,} bytes with no text at all")


def saved_keys(index: Index, sources: list[Path], output: Path, temporary: ExitStack) -> Path:
    """Where neighbours' keys are saved: in the user's index, or else beside the output until it is done."""
    if index.path in sources:
        return index.path
    folder = output.resolve().with_name(f".{output.resolve().name}.keys")
    temporary.push(lambda failure, *_: None if failure else shutil.rmtree(folder, ignore_errors=True))
    return folder


def names_record(index: Index) -> dict[str, object]:
    """The documents' names, without the folders that they all lie in: no business of the model's users."""
    names = [entry.name for entry in index.documents()]
    folders = {}
    for is_absolute in (False, True):
        alike = [name for name in names if Path(name).is_absolute() == is_absolute]
        shared = os.path.commonprefix(alike)  # noqa: RUF071  (the names need not be paths)
        folders[is_absolute] = max(shared.rfind("/"), shared.rfind(os.sep)) + 1
    return {
        "corpus": digest(ids for _, ids in index.each_document()),
        "documents": [name[folders[Path(name).is_absolute()] :] for name in names],
    }


def _fixed_bytes(with_neighbours: bool) -> int:
    """Room for the ids that a model has beyond its tokenizer's, and for the neighbours' projection."""
    return 2**12 + with_neighbours * 2**21


def _bytes(size: int | str) -> float:
    if not (found := _SIZE.fullmatch(str(size))):
        raise NgmError(f"the corpus's size must be like 200MB or 1.5GB, not {size!r}")
    unit = (found[2] or "").lower()
    return float(found[1]) * (1024 if unit.endswith("i") else 1000) ** (" kmg".index(unit[:1]) if unit else 0)
