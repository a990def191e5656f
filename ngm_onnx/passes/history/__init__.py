"""The history: one more cache layer, into which each step writes its tokens for later steps to read.

layers      declares its inputs and outputs
places      works out at which positions a token's window lies
encodings   turns tokens into the cache's rows, and back
writers     appends those rows as the model appends its own
"""

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import branches, flow
from ngm_onnx.decoder.attention import GroupedAttention
from ngm_onnx.decoder.cache import State
from ngm_onnx.decoder.finder import Body, Decoder
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.history import writers
from ngm_onnx.passes.history.encodings import Embeddings, Ids, PackedIds
from ngm_onnx.passes.history.layers import Slot, declare_layers
from ngm_onnx.passes.history.places import ByLength, ByMask, float_mask, ones_along
from ngm_onnx.subgraphs import history


class History:
    """Of one body."""

    def __init__(self, decoder: Decoder, body: Body, slots: list[Slot]) -> None:
        self._build = build = Builder(decoder.model, body.graph)
        interface, has_past = decoder.interface, bool(slots) and _reads_its_past(body.graph, slots[0].like)
        attention = GroupedAttention.of(slots[0].like.writer(body.graph)) if has_past else None
        self._encoding = encoding = _encoding(interface, attention, slots)(build, decoder, slots)
        by_length = (
            ByLength(build, encoding.ones(), attention.last_position)
            if attention and interface.closes_gaps
            else None
        )
        if attention is None:
            self.presents = writers.by_concat(build, slots, encoding.rows(), has_past)
        elif by_length and isinstance(encoding, PackedIds):
            self.presents = writers.by_attention(build, attention, slots, *encoding.packed_rows(by_length))
        else:
            self.presents = writers.by_attention(
                build, attention, slots, encoding.rows(), attention.last_position
            )
        self._stored = self.presents if has_past else []
        self._places = by_length or self._by_mask(interface.mask)

    def window(self, size: int) -> tuple[ir.Value, ir.Value]:
        """Each new position's newest `size` tokens, as int32 ids or embeddings, and which of them exist."""
        seen = self._build.call(history.exists, self._places.ordinal, np.arange(size, dtype=np.int32))
        return self._encoding.read(self._stored, self._places.positions, size), seen

    def _by_mask(self, mask: ir.Value | None) -> ByMask | ByLength:
        """With no mask, every position holds a token."""
        build, ones = self._build, self._encoding.ones()
        if mask is not None:
            return ByMask(build, ones, float_mask(build, mask))
        held = (self._stored[0], [1, 3]) if self._stored else (self._encoding.new, [2])
        return ByLength(build, ones, build.call(history.last_of, ones_along(build, *held)))


def _reads_its_past(body: ir.Graph, state: State) -> bool:
    return state.past in flow.upstream(branches.output_in(body, state.present))


def _encoding(
    interface: Interface, attention: GroupedAttention | None, slots: list[Slot]
) -> type[Ids | Embeddings]:
    """The operator that writes the history also attends to it, which on a CPU costs what a real layer does.

    Packed, there are far fewer rows. But an app can then not drop the oldest positions, so the history is
    packed only where that would break the model anyway. On a GPU, whose caches are 16-bit, the extra
    operators would cost more than they save.
    """
    if interface.takes_embeddings:
        return Embeddings
    cannot_drop = attention is not None and attention.rotates_by_length and interface.closes_gaps
    return PackedIds if cannot_drop and slots[0].dtype == ir.DataType.FLOAT else Ids


def add_history(decoder: Decoder) -> tuple[dict[ir.Graph, History], int]:
    """Returns each body's history, and the number of cache layers added."""
    slots = declare_layers(decoder)
    histories = {body.graph: History(decoder, body, slots) for body in decoder.bodies}
    for number, slot in enumerate(slots):
        presents = [history.presents[number] for history in histories.values()]
        branches.add_output(decoder.model.graph, presents, like=slot.present)
    return histories, len(slots) // 2
