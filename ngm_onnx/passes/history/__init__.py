"""The history: one more cache layer, into which each step writes its tokens for later steps to read.

layers      declares its inputs and outputs
places      works out at which positions a token's window lies
encodings   turns tokens into the cache's rows, and back
writers     appends those rows as the model appends its own
"""

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import branches, flow
from ngm_onnx.decoder.finder import Decoder
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.history import encodings, writers
from ngm_onnx.passes.history.layers import Slot, declare_layers
from ngm_onnx.passes.history.places import Places
from ngm_onnx.subgraphs import history


class History:
    """Of one body."""

    def __init__(self, decoder: Decoder, body: ir.Graph, slots: list[Slot]) -> None:
        self._build = build = Builder(decoder.model, body)
        self.presents: list[ir.Value] = []
        self._has_past = bool(slots) and slots[0].like.past in flow.upstream(
            branches.output_in(body, slots[0].like.present)
        )
        writer = writers.writer_for(build, slots, self._has_past)
        self._places = Places(build, decoder.interface, writer.attention)
        if slots:
            self._encoding = encodings.encoding_for(build, decoder, slots, self._places)
            self.presents = writer.write(slots, *self._encoding.rows())

    def window(self, size: int) -> tuple[ir.Value, ir.Value]:
        """Each new position's newest `size` tokens, as int64 ids or embeddings, and which of them exist."""
        position, seen = self._places.windows(np.arange(size), self.presents[0] if self._has_past else None)
        if self._has_past:
            return self._encoding.read(self.presents, position), seen
        return self._build.call(history.read_inputs, self._places.tokens, position), seen


def add_history(decoder: Decoder) -> tuple[dict[ir.Graph, History], int]:
    """Returns each body's history, and the number of cache layers added."""
    slots = declare_layers(decoder)
    histories = {body.graph: History(decoder, body.graph, slots) for body in decoder.bodies}
    for number, slot in enumerate(slots):
        presents = [history.presents[number] for history in histories.values()]
        branches.add_output(decoder.model.graph, presents, like=slot.present)
    return histories, len(slots) // 2
