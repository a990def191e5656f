"""The corpus memory by its definition in docs/corpus.md: a scan of the corpus, one position at a time.

It shares no code and no constant with the graph. From the model it takes only the recorded weights, the
corpus's tokens, and the neighbours' keys.
"""

from collections import Counter
from functools import cmp_to_key, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax

from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath

_SEPARATOR, _WINDOW = 2**24, 16

Evidence = tuple[dict[int, float], float]
"""The known followers' counts, and the context's own."""


def mix(
    model: StrPath, ids: np.ndarray, base_logits: np.ndarray, states: np.ndarray | None = None
) -> np.ndarray:
    """The [position, token] log-probabilities that a model with a corpus must give for one sequence.

    With neighbours, it also needs the model's final `states`.
    """
    tables, settings = _stored(model)
    log_p = log_softmax(np.asarray(base_logits, np.float64), axis=-1)
    for t in range(len(ids)):
        recent, p = ids[: t + 1][::-1][:256], np.maximum(np.exp(log_p[t]), 1e-35)
        if "scorer" in settings:
            state = states[t] if states is not None and settings["neighbours"] else None
            boosts = _network(tables, settings["scorer"], recent, p, state)
        else:
            boosts = _mixture(tables["tokens"], settings["weights"], recent, p)
        for token, boost in boosts.items():
            log_p[t, token] += settings.get("strength", 1) * boost
    return log_softmax(log_p, axis=-1)


def sample_ids(model: StrPath, length: int) -> np.ndarray:
    """Two stretches of the corpus, so that matches grow, break off and grow again."""
    tokens = _stored(model)[0]["tokens"]
    text = tokens[tokens != _SEPARATOR]
    starts = np.repeat([len(text) // 3, len(text) * 2 // 3], [length - length // 4, length // 4])
    return text.take(starts + np.arange(length), mode="wrap").astype(np.int64)


def _matches(tokens: np.ndarray, recent: np.ndarray) -> list[np.ndarray]:
    """For each length from 1 to the longest that occurs, where the context's followers stand."""
    found, places = [], np.flatnonzero(tokens == recent[0]) + 1
    places = places[tokens[places] != _SEPARATOR]
    for length, token in enumerate(recent[:_WINDOW], 1):
        if not len(places := places[tokens[places - length] == token]):
            break
        found.append(places)
    return found


def _network(
    tables: dict[str, np.ndarray],
    weights: dict[str, Any],
    recent: np.ndarray,
    p: np.ndarray,
    state: np.ndarray | None,
) -> dict[int, float]:
    tokens, unigrams = tables["tokens"], tables["unigrams"]
    matches = _matches(tokens, recent)
    lengths = {"1": 1, "2": 2, "3": 3, "4": 4, "6": 6, "long": max(len(matches), 8)}
    evidence = {
        kind: _count(tokens[matches[n - 1]].tolist() if n <= len(matches) else [])
        for kind, n in lengths.items()
    }
    own_counts = np.array([unigrams[token] if token < len(unigrams) else 0 for token in recent])
    ratios = np.log((own_counts + 0.3) / (0.1 * unigrams.sum() / (recent + 10) + 0.3))
    position = {
        "match": np.log1p(len(matches)),
        "recent": np.log1p(len(recent)),
        "confidence": p.max(),
        "doubt": np.log(1.001 - p.max()),
        "recent_count": np.log1p(own_counts).mean(),
        "recent_commoner": ratios.clip(0).mean(),
        "recent_rarer": (-ratios).clip(0).mean(),
        "recent_known": np.mean(own_counts > 0),
    }
    position["echo"], said_next = _echo(recent.tolist())
    for kind, (counts, total) in evidence.items():
        position[f"agreement_{kind}"] = sum(count * p[token] for token, count in counts.items()) / (
            total + 0.5
        )
    if state is not None:
        near, position["cosine"] = _neighbours(tables, state)
        evidence |= near
    position |= {
        f"top_{kind}": np.log1p(max(counts.values(), default=0)) for kind, (counts, _) in evidence.items()
    }
    boosts = {}
    for token in {token for counts, _ in evidence.values() for token in counts}:
        own = {kind: (counts.get(token, 0), total) for kind, (counts, total) in evidence.items()}
        present = min(sum(count for count, _ in own.values()), 1)
        features = position | {"p": p[token], "log_p": np.log(p[token])}
        features["echoed"] = position["echo"] * (token == said_next)
        for kind, (count, total) in (own | {"0": (unigrams[token], max(unigrams.sum(), _WINDOW))}).items():
            features[f"count_{kind}"], features[f"expected_{kind}"] = np.log(
                [count + 0.3, total * p[token] + 0.3]
            )
            features[f"share_{kind}"], features[f"total_{kind}"] = count / (total + 0.5), np.log1p(total)
        hidden = np.array([features[name] for name in weights["hidden"]]) @ np.array(
            [*weights["hidden"].values()]
        )
        boosts[token] = present * np.maximum(hidden + weights["bias"], 0) @ weights["output"]
    return boosts


def _echo(recent: list[int]) -> tuple[float, int | None]:
    """The longest and then latest match of up to 4 tokens in the text itself, and what followed it."""
    for length in (4, 3, 2, 1):
        for distance in range(min(len(recent), 252)):
            if recent[distance + 1 :][:length] == recent[:length]:
                return length - distance / 256, recent[distance]
    return 0, None


def _count(followers: list[int]) -> Evidence:
    """Of a context that occurs over 32 times, only the 12 commonest are known; in a tie, the lower ids."""
    counts = Counter(sorted(followers)).most_common(12 if len(followers) > 32 else None)
    return dict(counts), len(followers)


def _neighbours(tables: dict[str, np.ndarray], state: np.ndarray) -> tuple[dict[str, Evidence], float]:
    query = (state.astype(np.float64) - tables["mean"]) @ tables["matrix"]
    query /= max(np.linalg.norm(query), 1e-15)
    pages = np.argsort(-(query @ tables["centres"]), kind="stable")[:4]
    cosines = (((tables["keys"][pages] - 128.0) / 200) * query).sum(-1).ravel()
    nearest = np.argsort(-cosines, kind="stable")[:32]
    evidence: dict[str, Evidence] = {}
    for kind, sharpness in (("near", 8), ("nearest", 40)):
        counts: dict[int, float] = {}
        for token, share in zip(
            tables["key_tokens"][pages].ravel()[nearest], softmax(sharpness * cosines[nearest]), strict=True
        ):
            counts[int(token)] = counts.get(int(token), 0) + 50 * share
        evidence[kind] = counts, 50
    return evidence, cosines.max()


def _mixture(
    tokens: np.ndarray, weights: dict[str, float], recent: np.ndarray, p: np.ndarray
) -> dict[int, float]:
    if not (matches := _matches(tokens, recent)):
        return {}
    places = read = matches[-1]
    if len(places) > 64:
        read = _by_preceding_text(tokens, places)[np.arange(64) * len(places) // 64]
    found, counts = np.unique(tokens[read], return_counts=True)
    shares = counts / len(read)
    features = {
        "bias": 1,
        "length": np.log(len(matches)),
        "count": np.log(len(places)),
        "sparse": len(found) == 1,
        "purity": shares @ shares * np.log(len(read)),
        "confidence": p.max(),
        "agreement": shares @ p[found],
    }
    odds = sum(weights[name] * value for name, value in features.items())
    return dict(zip(found.tolist(), np.logaddexp(0, odds + np.log(shares / p[found])), strict=True))


def _by_preceding_text(tokens: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The order in which the occurrences of a frequent match are sampled."""
    text = tokens[_WINDOW:][::-1].astype(">u4").tobytes()

    def before(place: int, size: int = 256) -> bytes:
        start = 4 * (len(tokens) - place)
        return text[start : start + size]

    def compare(a: int, b: int) -> int:
        size = 256
        while before(a, size) == before(b, size):
            size *= 8
        return -1 if before(a, size) < before(b, size) else 1

    return np.array(sorted(sorted(places.tolist(), key=before), key=cmp_to_key(compare)))


def _stored(model: StrPath) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    graph = ModelFiles.find(model).graph
    return _read(graph, graph.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _read(graph: Path, _modified: int) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    model = ModelFiles.find(graph).load()
    tables = {
        name.removeprefix("ngm_onnx/corpus/"): value.const_value.numpy()
        for name, value in model.graph.initializers.items()
        if name.startswith("ngm_onnx/corpus/") and value.const_value is not None
    }
    if (memory := Memory.of(model)) is None or memory.corpus is None or "tokens" not in tables:
        raise NgmError(f"the graph of {graph} holds no corpus")
    tokens = tables["tokens"] = tables["tokens"].astype(np.int32)
    return tables | {"unigrams": np.bincount(tokens[tokens != _SEPARATOR])}, memory.corpus
