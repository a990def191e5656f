"""Graphs whose shapes are fixed, as compilers for NPUs and browsers want them."""

from typing import NamedTuple

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.config import context_length
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.interface import Interface


class Fixed(NamedTuple):
    """A size that is free is None."""

    batch: int | None
    step: int | None
    past: int | None
    """The positions of a cache input."""
    mask: int | None
    appends: bool
    """Whether the cache comes out longer than it went in. The host then pads it on the left."""

    @classmethod
    def of(cls, interface: Interface) -> "Fixed | None":
        """A sliding window's cache has a size of its own, which its attention keeps."""
        states = [
            state for layer in interface.cache_layers() for state in layer if state.past and not state.window
        ]
        found = cls(
            flow.static_dim(interface.tokens, 0),
            flow.static_dim(interface.tokens, 1),
            min(filter(None, (flow.static_dim(state.declared, 2) for state in states)), default=None),
            None if interface.mask is None else flow.static_dim(interface.mask, 1),
            appends=any(not (state.scatter or state.can_share) for state in states),
        )
        return found if found.step or found.past or (found.batch or 1) > 1 else None


def room_in(files: ModelFiles, interface: Interface | None = None) -> int | None:
    """The most tokens that the configs and the graph's shapes allow, however they are cut into steps."""
    interface = interface or Interface.of(files.load_whole().graph)
    limits = [context_length(files)]
    if (fixed := Fixed.of(interface)) and not interface.is_cached:
        limits.append(fixed.step)
    elif fixed and fixed.past:
        limits.append(fixed.past + 1 - (0 if fixed.appends else fixed.step or 1))
    return min(filter(None, limits), default=None)
