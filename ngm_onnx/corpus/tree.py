"""A wide search tree over contexts, which a graph goes down in a few steps."""

import math

import numpy as np

UNSEEN = -1
"""In a context, before the first token."""
LOWEST = UNSEEN - 1
"""Fills up a key, so that every context that starts like it sorts after it."""

_MAX_FANOUT = 96


def levels_of(keys: np.ndarray) -> list[np.ndarray]:
    """From the root down, each [node, token, key].

    `keys` are [leaf, token], the highest first. A context is led to the first leaf whose key is not above
    it, and the last leaf takes whatever is left.
    """
    count, width = keys.shape
    depth = max(math.ceil(math.log(count, _MAX_FANOUT)), 1)
    fanout = int(count ** (1 / depth)) + 1
    full = np.full((fanout**depth, width), LOWEST, np.float32)
    full[: count - 1] = keys[:-1]
    children = (full[fanout**below - 1 :: fanout**below] for below in reversed(range(depth)))
    return [
        np.ascontiguousarray(some.reshape(-1, fanout, width)[:, :-1].transpose(0, 2, 1)) for some in children
    ]
