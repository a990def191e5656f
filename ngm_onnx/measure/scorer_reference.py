"""The two scorers by their definitions in docs/corpus.md and docs/speech.md: a scan of the corpus.

They share no code and no constant with the graph.
"""

from collections import Counter
from functools import cmp_to_key
from typing import Any

import numpy as np
from scipy.special import softmax

SEPARATOR, WINDOW = 2**24, 16
_SPELLING = ("starts_word", "letters", "capital", "length", "log_id", "as_word_end", "as_fragment")

Evidence = tuple[dict[int, float], float]
"""The known followers' counts, and the context's own."""


def _matches(tokens: np.ndarray, recent: np.ndarray) -> list[np.ndarray]:
    """For each length from 1 to the longest that occurs, where the context's followers stand."""
    found, places = [], np.flatnonzero(np.isin(tokens, recent[:1])) + 1
    places = places[tokens[places] != SEPARATOR]
    for length, token in enumerate(recent[:WINDOW], 1):
        if not len(places := places[tokens[places - length] == token]):
            break
        found.append(places)
    return found


def network(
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
    }
    traits = {"count": np.log1p(own_counts), "known": own_counts > 0}
    traits |= {"commoner": ratios.clip(0), "rarer": (-ratios).clip(0)}
    position |= {f"recent_{name}": values.sum() / max(len(recent), 1) for name, values in traits.items()}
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
    candidates, boosts = {token for counts, _ in evidence.values() for token in counts}, {}
    if for_speech := "spelling" in tables:
        position |= _word_edges(tables["spelling"][:, 0], evidence, recent)
        candidates |= {*np.flatnonzero(p > np.sort(p)[-25:][0]).tolist()}
    for token in candidates:
        own = {kind: (counts.get(token, 0), total) for kind, (counts, total) in evidence.items()}
        present = 1 if for_speech else min(sum(count for count, _ in own.values()), 1)
        features = position | {"p": p[token], "log_p": np.log(p[token])}
        features["echoed"] = position["echo"] * (token == said_next)
        if for_speech:
            features |= dict(zip(_SPELLING, tables["spelling"][token], strict=True))
        for kind, (count, total) in (
            own | {"0": (unigrams[token] if token < len(unigrams) else 0, max(unigrams.sum(), WINDOW))}
        ).items():
            features[f"count_{kind}"], features[f"expected_{kind}"] = np.log(
                [count + 0.3, total * p[token] + 0.3]
            )
            features[f"share_{kind}"], features[f"total_{kind}"] = count / (total + 0.5), np.log1p(total)
        hidden = np.array([features[name] for name in weights["hidden"]]) @ np.array(
            [*weights["hidden"].values()]
        )
        boosts[token] = present * np.maximum(hidden + weights["bias"], 0) @ weights["output"]
    return boosts


def _word_edges(
    starts_word: np.ndarray, evidence: dict[str, Evidence], recent: np.ndarray
) -> dict[str, float]:
    """How often the corpus ends its word here, and which of the newest tokens began one."""
    ends = {
        f"word_ends_{kind}": sum(count * starts_word[token] for token, count in counts.items())
        / (total + 0.5)
        for kind, (counts, total) in evidence.items()
    }
    return ends | {f"word_began_{n}": starts_word[recent[n]] if n < len(recent) else 1 for n in range(3)}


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


def mixture(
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
    text = tokens[WINDOW:][::-1].astype(">u4").tobytes()

    def before(place: int, size: int = 256) -> bytes:
        start = 4 * (len(tokens) - place)
        return text[start : start + size]

    def compare(a: int, b: int) -> int:
        size = 256
        while before(a, size) == before(b, size):
            size *= 8
        return -1 if before(a, size) < before(b, size) else 1

    return np.array(sorted(sorted(places.tolist(), key=before), key=cmp_to_key(compare)))
