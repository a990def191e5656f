"""The corpus memory by its definition: a scan of the corpus, with no suffix array and no search tree.

It takes from the graph only the corpus's tokens and the recorded settings.
"""

from functools import cmp_to_key, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

from ngm_onnx.corpus.tables import MAX_LENGTH, SEPARATOR
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.passes.corpus import stored_tokens


def mix(model: StrPath, ids: np.ndarray, base_logits: np.ndarray) -> np.ndarray:
    """The [position, token] log-probabilities that a model with a corpus must give for one sequence."""
    tokens, settings = _stored(model)
    log_p = log_softmax(np.asarray(base_logits, np.float64), axis=-1)
    has_follower = np.append(tokens[1:] != SEPARATOR, False)
    for t in range(len(ids)):
        ends, length = np.flatnonzero((tokens == ids[t]) & has_follower), 1
        if not len(ends):
            continue
        while length < min(t + 1, settings["max_length"]):
            if not len(longer := ends[tokens[ends - length] == ids[t - length]]):
                break
            ends, length = longer, length + 1
        taken, most = ends, settings["max_continuations"]
        if len(ends) > most:
            taken = _by_preceding_text(tokens, ends)[np.arange(most) * len(ends) // most]
        followers = tokens[taken + 1]
        found, counts = np.unique(followers, return_counts=True)
        shares, p = counts / len(followers), np.exp(log_p[t])
        features = {
            "bias": 1,
            "length": np.log(length),
            "count": np.log(len(ends)),
            "sparse": len(found) == 1,
            "purity": shares @ shares * np.log(len(followers)),
            "confidence": p.max(),
            "agreement": shares @ p[found],
        }
        odds = sum(settings["weights"][name] * value for name, value in features.items())
        ruled_out_by = np.minimum(log_p[t, found] + 100, 0)
        log_p[t, found] = np.logaddexp(log_p[t, found], odds + np.log(shares) + ruled_out_by)
    return log_softmax(log_p, axis=-1)


def sample_ids(model: StrPath, length: int) -> np.ndarray:
    """Two stretches of the corpus, so that matches grow, break off and grow again."""
    tokens, _ = _stored(model)
    text = tokens[tokens != SEPARATOR]
    starts = np.repeat([len(text) // 3, len(text) * 2 // 3], [length - length // 4, length // 4])
    return text.take(starts + np.arange(length), mode="wrap").astype(np.int64)


def _by_preceding_text(tokens: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The order in which the occurrences of a frequent match are sampled."""
    text = tokens[MAX_LENGTH:][::-1].astype(">u4").tobytes()

    def before(end: int, size: int = 256) -> bytes:
        start = 4 * (len(tokens) - 1 - end)
        return text[start : start + size]

    def compare(a: int, b: int) -> int:
        size = 256
        while before(a, size) == before(b, size):
            size *= 8
        return -1 if before(a, size) < before(b, size) else 1

    return np.array(sorted(sorted(ends.tolist(), key=before), key=cmp_to_key(compare)))


def _stored(model: StrPath) -> tuple[np.ndarray, dict[str, Any]]:
    graph = ModelFiles.find(model).graph
    return _read(graph, graph.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _read(graph: Path, _modified: int) -> tuple[np.ndarray, dict[str, Any]]:
    model = ModelFiles.find(graph).load()
    memory, tokens = Memory.of(model), stored_tokens(model)
    if memory is None or memory.corpus is None or tokens is None:
        raise NgmError(f"the graph of {graph} holds no corpus")
    return tokens, memory.corpus
