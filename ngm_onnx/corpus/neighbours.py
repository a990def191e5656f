"""The corpus as the model sees it (kNN-LM, arXiv 1911.00172): a key for each token, in pages of alike keys.

A token's key is the model's final state before it, cut down to a few bytes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

DIMENSIONS = 60
PAGE = 256
PAGES_READ = 4
NEIGHBOURS = 32
SHARPNESS = {"near": 8.0, "nearest": 40.0}
"""For each kind of evidence, the factor on the cosines before their softmax."""
SCALE, ZERO = 200.0, 128
"""A key's byte is SCALE times a unit vector's entry, plus ZERO."""

_ROUNDS, _MOST_SAMPLED = 4, 4096  # of two-means, for each split
_BATCH = 1 << 16


class Projection(NamedTuple):
    """On the main components, each divided by the fourth root of its variance."""

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def of(cls, states: np.ndarray) -> "Projection":
        mean = states.mean(0)
        variances, axes = np.linalg.eigh((states - mean).T @ (states - mean) / len(states))
        floor = 1e-3 * variances.mean() + 1e-12  # a small corpus does not span them all
        matrix = axes[:, -DIMENSIONS:] / (variances[-DIMENSIONS:].clip(0) + floor) ** 0.25
        return cls(mean, matrix.astype(np.float32))

    def keys(self, states: np.ndarray) -> np.ndarray:
        units = _unit((states - self.mean) @ self.matrix)
        return (units * SCALE + ZERO).round().clip(0, 255).astype(np.uint8)


class Keys(NamedTuple):
    projection: Projection
    keys: np.ndarray
    positions: np.ndarray
    """Of each key's token, in the index's `tokens()`."""


@dataclass(frozen=True)
class Neighbours:
    projection: Projection
    centres: np.ndarray
    """[page, dimension], of unit length."""
    keys: np.ndarray
    """[page, key, dimension]. The last page is filled up with keys that are near nothing."""
    tokens: np.ndarray
    """[page, key]"""

    @classmethod
    def of(cls, found: Keys, tokens: np.ndarray) -> "Neighbours":
        order = _alike_together(found.keys)
        filler = -len(order) % PAGE
        keys = np.pad(found.keys[order], [(0, filler), (0, 0)], constant_values=ZERO)
        keys = keys.reshape(-1, PAGE, keys.shape[1])
        followers = np.pad(tokens[found.positions[order]], (0, filler), mode="edge").reshape(-1, PAGE)
        centres = _unit(keys.mean(1, dtype=np.float32) - ZERO)
        return cls(found.projection, centres, keys, followers.astype(np.float32))


def _alike_together(keys: np.ndarray) -> np.ndarray:
    """An order in which each page holds one cluster: split in two, at a page's edge, until each is one."""
    order, pending, rng = np.arange(len(keys)), [(0, len(keys))], np.random.default_rng(0)
    while pending:
        start, end = pending.pop()
        if end - start <= PAGE:
            continue
        members = order[start:end]
        direction, share = _two_means(keys[members[:: len(members) // _MOST_SAMPLED + 1]], rng)
        along = [keys[members[at : at + _BATCH]] @ direction for at in range(0, len(members), _BATCH)]
        order[start:end] = members[np.concatenate(along).argsort(kind="stable")]
        pages = -(-len(members) // PAGE)
        cut = start + PAGE * int(
            np.clip(round(share * pages), max(pages // 8, 1), pages - max(pages // 8, 1))
        )
        pending += [(start, cut), (cut, end)]
    return order


def _two_means(keys: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """The direction from one cluster to the other, and the first one's share of the keys."""
    points = keys - keys.mean(0, dtype=np.float32)
    direction, threshold = np.asarray(rng.standard_normal(keys.shape[1]), np.float32), 0.0
    for _ in range(_ROUNDS):  # towards the main component, as a start
        direction = _unit(points @ direction @ points)
    for _ in range(_ROUNDS):
        second = points @ direction > threshold
        if second.all() or not second.any():
            break
        means = points[~second].mean(0), points[second].mean(0)
        direction = means[1] - means[0]
        threshold = direction @ (means[0] + means[1]) / 2
    return direction, float(np.mean(points @ direction <= threshold))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
