"""The history: one more cache layer, into which each step writes its tokens for later steps to read.

layers      declares its inputs and outputs
places      works out at which positions a token's window lies
encodings   turns tokens into the cache's rows, and back
writers     appends those rows as the model appends its own
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import branches, flow
from ngm_onnx.decoder.attention import GroupedAttention
from ngm_onnx.decoder.cache import State
from ngm_onnx.decoder.finder import Body, Decoder
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.history import places, writers
from ngm_onnx.passes.history.encodings import Embeddings, Ids, PackedIds
from ngm_onnx.passes.history.layers import Slot, declare_layers
from ngm_onnx.passes.history.places import Places, Step
from ngm_onnx.subgraphs import history


class History:
    """Of one body. Its `tokens` are ids, or else the model's `inputs_embeds`."""

    def __init__(self, decoder: Decoder, body: Body, slots: list[Slot], tokens: ir.Value) -> None:
        self._build = build = Builder(decoder.model, body.graph)
        interface, has_past = decoder.interface, bool(slots) and _reads_its_past(body.graph, slots[0].like)
        attention = GroupedAttention.of(slots[0].like.writer(body.graph)) if has_past else None
        self._encoding = encoding = _encoding(interface, attention, slots, tokens)(
            build, decoder, slots, tokens
        )
        ones, step, written_at = encoding.ones(), None, None
        if attention and interface.closes_gaps:
            step = Step.ending_at(build, ones, attention.last_position)
        if attention and step and isinstance(encoding, PackedIds):
            self.presents = writers.by_attention(build, attention, slots, *encoding.packed_rows(step))
        elif attention:
            self.presents = writers.by_attention(
                build, attention, slots, encoding.rows(), attention.last_position
            )
        elif has_past and (scatter := slots[0].like.scatter):
            written_at = places.as_told(build, ones, interface.write_position(scatter))
            self.presents = writers.by_scatter(build, slots, encoding.rows(), written_at)
        else:
            self.presents = writers.by_concat(build, slots, encoding.rows(), has_past)
        self._stored = self.presents if has_past else []
        self._places = step.places(build) if step else self._place(ones, interface.mask, written_at)

    def window(self, size: int) -> tuple[ir.Value, ir.Value]:
        """Each new position's newest `size` tokens, as int32 ids or embeddings, and which of them exist."""
        seen = self._build.call(history.exists, self._places.ordinal, np.arange(size, dtype=np.int32))
        return self._encoding.read(self._stored, self._places.positions, size), seen

    def _place(self, ones: ir.Value, mask: ir.Value | None, written_at: ir.Value | None) -> Places:
        """With no mask, every position holds a token."""
        build = self._build
        if mask is not None:
            return places.by_mask(build, ones, mask, written_at)
        if written_at is not None:
            return Places(build, written_at)
        held = (self._stored[0], [1, 3]) if self._stored else (self._encoding.new, [2])
        last = build.call(history.last_of, places.ones_along(build, *held))
        return Step.ending_at(build, ones, last).places(build)


def _reads_its_past(body: ir.Graph, state: State) -> bool:
    return state.past in flow.upstream(branches.output_in(body, state.present))


def _encoding(
    interface: Interface, attention: GroupedAttention | None, slots: list[Slot], tokens: ir.Value
) -> type[Ids | Embeddings]:
    """The operator that writes the history also attends to it, which on a CPU costs what a real layer does.

    Packed, there are far fewer rows. But an app can then not drop the oldest positions, so the history is
    packed only where that would break the model anyway. On a GPU, whose caches are 16-bit, the extra
    operators would cost more than they save.
    """
    if interface.takes_embeddings and tokens is interface.tokens:
        return Embeddings
    cannot_drop = attention is not None and attention.rotates_by_length and interface.closes_gaps
    return PackedIds if cannot_drop and slots[0].dtype == ir.DataType.FLOAT else Ids


def add_history(
    decoder: Decoder, added: int, ids: Mapping[ir.Graph, ir.Value] | None = None
) -> tuple[dict[ir.Graph, History], int]:
    """Returns each body's history, and its number of cache layers, which come after `added` others.

    It holds the model's own tokens, or else each body's `ids`.
    """
    slots = declare_layers(decoder, decoder.interface.takes_embeddings and not ids, added)
    histories = {
        body.graph: History(decoder, body, slots, ids[body.graph] if ids else decoder.interface.tokens)
        for body in decoder.bodies
    }
    for number, slot in enumerate(slots):
        presents = [history.presents[number] for history in histories.values()]
        branches.add_output(decoder.model.graph, presents, like=slot.present)
    return histories, len(slots) // 2
