"""The one pass of a model over its corpus that neighbours need. It saves its work, and so can be resumed."""

import hashlib
import shutil
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ngm_onnx.corpus import layout
from ngm_onnx.corpus.index import Index
from ngm_onnx.corpus.neighbours import Keys, Projection
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.fixed import room_in
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.errors import NgmError, refusing
from ngm_onnx.folders import new_file
from ngm_onnx.passes.splice import Surgery
from ngm_onnx.passes.taps import tap
from ngm_onnx.progress import progress
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.chat import Chat

_WINDOW = 512
_PART_TOKENS = 16_384
"""Saved together. The first part, drawn from all over the corpus, also gives the projection."""
_SAMPLED = 1024  # of each weight, to tell one model from another


def keys_of(files: ModelFiles, index: Index, saved: Path, device: str = "cpu") -> Keys:
    """`saved` is a folder for the parts. Those of this model and this corpus that it holds are used again."""
    tokens, lead = index.tokens(), Chat(files.folder).start_ids
    folder = saved / (layout.KEYS + _fingerprint(files, tokens))
    load = cache(lambda: Runner(files.graph, device, _output_final_state))
    windows = _windows(tokens, index.vocab_size, min(_WINDOW, room_in(files) or _WINDOW) - len(lead))
    if not windows:
        raise NgmError("neighbours need a document of two tokens or more")
    part_of = np.cumsum([len(window) for window in windows]) // _PART_TOKENS
    parts: list[dict[str, np.ndarray]] = []
    with progress("reading the corpus", total=sum(map(len, windows)), unit="tokens") as bar:
        for number in np.unique(part_of):
            own = [windows[at] for at in np.flatnonzero(part_of == number)]
            if (path := folder / f"{number}.npz").exists():
                bar.total = (bar.total or 0) - sum(map(len, own))  # the estimate counts only real work
            else:
                states = np.concatenate(
                    [
                        _states(load(), lead, tokens[window.start - 1 : window.stop - 1], bar.update)
                        for window in own
                    ]
                )
                projection = (
                    Projection(parts[0]["mean"], parts[0]["matrix"]) if parts else Projection.of(states)
                )
                with new_file(path, force=True) as staged:
                    np.savez(staged, keys=projection.keys(states), **({} if parts else projection._asdict()))
                if saved == index.path and layout.Manifest.read(saved).shards != index.manifest.shards:
                    shutil.rmtree(folder, ignore_errors=True)  # they may tell of a document that was removed
                    raise NgmError(f"{saved} was changed while the model read it; run again")
            with refusing(f"cannot read {path}; delete it and run again"), np.load(path) as part:
                parts.append(dict(part))
    positions = np.concatenate([np.arange(window.start, window.stop, dtype=np.int32) for window in windows])
    return Keys(
        Projection(parts[0]["mean"], parts[0]["matrix"]),
        np.concatenate([part["keys"] for part in parts]),
        positions,
    )


def _windows(tokens: np.ndarray, separator: int, size: int) -> list[range]:
    """The positions that each run of the model predicts: all but a document's first. They are shuffled."""
    documents = pairwise(np.flatnonzero(tokens == separator).tolist())
    windows = [
        range(at, min(at + size, end)) for start, end in documents for at in range(start + 2, end, size)
    ]
    return [windows[at] for at in np.random.default_rng(0).permutation(len(windows))]


def _states(runner: Runner, lead: list[int], ids: np.ndarray, advance: Callable[[int], object]) -> np.ndarray:
    row = np.concatenate([lead if ids[: len(lead)].tolist() != lead else [], ids]).astype(np.int64)
    decoding = runner.start(len(row), outputs=["state"])
    decoding.step(row[None], keep=1)
    advance(len(ids))
    return decoding.outputs["state"][0, -len(ids) :]


def _output_final_state(model: ir.Model) -> None:
    remove_memory(model)
    tap(model, [{"state": [into.final_state()]} for into in Surgery.on(model).splices])


def _fingerprint(files: ModelFiles, tokens: np.ndarray) -> str:
    digest = hashlib.sha256(tokens.data)
    remove_memory(model := files.load())
    for _, value in sorted(model.graph.initializers.items()):
        if value.const_value is not None:
            digest.update(value.const_value.numpy().reshape(-1)[:_SAMPLED].tobytes())
    return digest.hexdigest()[:16]
