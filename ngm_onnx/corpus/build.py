"""Building an index: tokenize, reverse, sort."""

import gzip
import itertools
import json
import shutil
from collections.abc import Iterable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
from pydivsufsort import divsufsort

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.suffixes import Ids
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath, check_output, new_folder
from ngm_onnx.progress import progress
from ngm_onnx.text import tokens
from ngm_onnx.text.documents import as_paths, read_documents

_CHUNK = 1 << 18


def build_index(
    paths: StrPath | Iterable[StrPath],
    tokenizer: StrPath,
    output: StrPath,
    *,
    fields: Sequence[str] | None = None,
    verbatim: bool = False,
    force: bool = False,
    skipped: list[str] | None = None,
) -> Index:
    """Index the texts that `read_documents` finds, with the tokenizer of a model, a folder or a Hub id."""
    paths, file = as_paths(paths), tokens.find_tokenizer(tokenizer)
    check_output(Path(output), "index", force=force, sources=paths)
    documents = read_documents(paths, fields, tokenizer=tokenizer, verbatim=verbatim, skipped=skipped)
    named, texts = itertools.tee(documents)
    ids = tokens.tokenize_documents(texts, tokens.load_tokenizer(file))
    return build_index_from_ids(
        zip((document.name for document in named), ids, strict=True), file, output, force=force
    )


def build_index_from_ids(
    documents: Iterable[tuple[str, Ids]], tokenizer: StrPath, output: StrPath, *, force: bool = False
) -> Index:
    """Index documents that are already tokenized, each given as its name and its ids."""
    file = tokens.find_tokenizer(tokenizer)
    vocabulary = tokens.vocabulary(file)
    vocab_size = max(vocabulary, default=0) + 1
    if vocab_size > layout.MAX_VOCAB_SIZE:
        raise NgmError(f"{file} has {vocab_size:,} ids; an index takes at most {layout.MAX_VOCAB_SIZE:,}")
    width = layout.token_width(vocab_size)
    text, names, starts = _spell_backwards(documents, vocab_size, width)
    header = layout.Header(tokens.fingerprint(file), vocab_size, starts[-1] - len(starts), len(names))
    if not header.num_tokens:
        raise NgmError("there is no text to index")
    with new_folder(Path(output), "index", force=force, size=starts[-1] * (width + 4)) as folder:
        shutil.copyfile(file, folder / layout.TOKENIZER)
        (folder / layout.NAMES).write_bytes(gzip.compress(json.dumps(names).encode(), 1, mtime=0))
        np.array(starts, np.int32).tofile(folder / layout.STARTS)
        with (folder / layout.TOKENS).open("wb") as stream:
            stream.writelines([text, bytes(layout.PADDING_BYTES)])
        _write_order(text, width, folder / layout.ORDER)
        header.write(folder)
    for keys in Path(output).glob(layout.KEYS + "[0-9a-f]" * 16):  # they tell of the earlier text
        shutil.rmtree(keys)
    return Index(output)


def _spell_backwards(
    documents: Iterable[tuple[str, Ids]], vocab_size: int, width: int
) -> tuple[bytearray, list[str], list[int]]:
    """The reversed corpus as bytes, the documents' names, and where each starts in reading order."""
    separator = vocab_size.to_bytes(width)
    parts, names, starts = [separator], [], [1]
    with progress("tokenizing", unit="tokens") as bar:
        for name, document in documents:
            ids = np.asarray(document)
            if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
                raise NgmError(f"{name} holds an id outside the tokenizer's range, 0 to {vocab_size - 1}")
            names.append(name)
            starts.append(starts[-1] + len(ids) + 1)
            if starts[-1] > layout.MAX_TOKENS:
                raise NgmError(
                    f"one index holds at most {layout.MAX_TOKENS:,} tokens, and {name} goes past that; "
                    "split the corpus"
                )
            parts += [layout.spell(ids[::-1], width).tobytes(), separator]
            bar.update(len(ids))
    return bytearray().join(reversed(parts)), names, starts


def _write_order(text: bytearray, width: int, path: Path) -> None:
    """Sort the suffixes of the bytes, and keep those that start at a token."""
    with progress("sorting", total=len(text) // width, unit="tokens") as bar, ThreadPool(1) as pool:
        # The sort is one long C call. In a daemon thread, it lets the clock run and Ctrl-C work.
        job = pool.apply_async(divsufsort, [np.frombuffer(text, np.uint8)])
        while not job.ready():
            job.wait(1)
            bar.update(0)
        suffixes = job.get().view(np.uint32)
        with path.open("wb") as stream:
            for start in range(0, len(suffixes), _CHUNK):
                chunk = suffixes[start : start + _CHUNK]
                # Offset 0 is the corpus's last separator: the context of no position.
                chunk = chunk.compress((chunk // width * width == chunk) & (chunk > 0))
                stream.write(chunk.data)
                bar.update(len(chunk))
