"""A decoder, loaded to be run step by step."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.finder import well_formed
from ngm_onnx.decoder.fixed import Fixed, room_in
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import STRENGTH
from ngm_onnx.errors import NgmError, refusing
from ngm_onnx.folders import StrPath
from ngm_onnx.passes import head
from ngm_onnx.passes.stored_corpus import stored_tables
from ngm_onnx.runtime import capture, traits
from ngm_onnx.runtime.cache import Layout
from ngm_onnx.runtime.decoding import Decoding
from ngm_onnx.runtime.feeds import Encoded, Feeds
from ngm_onnx.runtime.on_host import Padded
from ngm_onnx.runtime.providers import captures_graphs, open_session


class Runner:
    """A loaded decoder, base or transformed. `edit` may change the graph first, in memory only."""

    def __init__(
        self,
        model: StrPath,
        device: str = "cpu",
        edit: Callable[[ir.Model], object] | None = None,
        options: ort.SessionOptions | None = None,
    ) -> None:
        self.files, self.device = ModelFiles.find(model), device
        loaded = self.files.load_whole()
        if edit:
            edit(loaded)
        with well_formed():
            interface = Interface.of(loaded.graph)
            self.vocab_size = flow.static_dim(interface.logits, -1)
            self.takes_embeddings = interface.takes_embeddings
            self.embedding_width = self.takes_embeddings and flow.static_dim(interface.tokens, -1)
            self.has_encoder = bool(interface.encoded)
            self.layout, self.feeds = Layout(interface, device), Feeds(interface)
            self.fixed, self.context_length = Fixed.of(interface), room_in(self.files, interface)
            self.padding_side = None if self.fixed else traits.padding_side(interface, self.layout)
            self.mixes_tokens = traits.mixes_tokens(interface)
            self.rotary_switch = traits.rotary_switch(loaded.graph)
            self.rounds_activations = device == "cpu" and traits.rounds_activations(interface)
            last_only = interface.gives_one_position
            self.can_capture = not self.fixed and capture.can_capture(interface, self.layout)
            self.selects_positions = head.select_positions(loaded, interface)
        self.gives_all_logits = self.selects_positions or not last_only
        self.can_split = bool(self.layout.tensors) and self.layout.can_rewind and not self.mixes_tokens
        """Whether a sequence can be cut into steps anywhere, and taken back, with the same result."""
        self.strength = _require_strength(loaded.graph)
        """The corpus's own, if it is an input."""
        self.session = self._open(loaded, options)
        self.corpus_tables = stored_tables(loaded)
        self.captures = device != "cpu" and captures_graphs(self.session, device)
        """Whether short steps are captured once on the GPU, and then replayed."""

    def start(
        self, capacity: int, batch: int = 1, outputs: Sequence[str] = (), encoded: Encoded | None = None
    ) -> "Decoding":
        """An empty batch with room for `capacity` positions. `outputs` are further graph outputs to fetch.

        An encoder-decoder needs what its `Encoder` made of the source.
        """
        if self.has_encoder and encoded is None:
            raise NgmError("an encoder-decoder cannot read a text alone: it needs a source, or audio")
        decoding = self._decoding(capacity, batch, outputs)
        decoding.encoded = self.feeds.from_encoder(encoded or {})
        return decoding

    def infer(self, names: list[str], feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        with refusing("ONNX Runtime failed to run the model"):
            return self.session.run(names, feeds)

    def _decoding(self, capacity: int, batch: int, outputs: Sequence[str]) -> "Decoding":
        return (Padded if self.fixed else Decoding)(self, capacity, batch, outputs)

    def _open(self, model: ir.Model, options: ort.SessionOptions | None) -> ort.InferenceSession:
        return open_session(model, self.device, options, capture=self.can_capture and self.device != "cpu")


def _require_strength(graph: ir.Graph) -> float | None:
    """Take an adjustable strength's default out of the graph, since an optional input cannot be bound."""
    strength = graph.initializers.get(STRENGTH)
    if strength is None or strength.const_value is None or not strength.is_graph_input():
        return None
    del graph.initializers[STRENGTH]
    return float(strength.const_value.numpy())
