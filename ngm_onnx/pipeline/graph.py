"""One graph on its way through `transform`, in memory."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder.config import sharing_layers, stated_layer_counts
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.finder import Decoder, find_decoder, well_formed
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError, NoPlaceForNgm
from ngm_onnx.passes.history.encodings import vocabulary_of
from ngm_onnx.passes.history.recovery import TokenRows
from ngm_onnx.passes.splice import SplicePass, Surgery
from ngm_onnx.pipeline.request import Passes, Request
from ngm_onnx.subgraphs.rows import COLUMNS
from ngm_onnx.text.spelling import Spelling


class Graph:
    """Making one runs the passes: ours, and then the caller's own."""

    def __init__(
        self, files: ModelFiles, model: ir.Model, request: Request, ours: Passes, theirs: Sequence[SplicePass]
    ) -> None:
        self.files, self.model, self.request, self._theirs = files, model, request, theirs
        self.removed: list[ir.ExternalTensor] = []
        """The tensors of a memory that was taken out, as far as they lie in data files."""
        had_layers = self._take_out_memory() if request.has_text else 0
        stated = {name: count - had_layers for name, count in stated_layer_counts(files).items()}
        decoder = find_decoder(model, stated, sharing_layers(files))
        self.why_no_ngm = decoder.why_no_ngm() if ours.ngm else None
        if self.why_no_ngm and request.insists_on_ngm:
            way = "add --no-ngm" if request.has_text else "give --corpus or --terms"
            raise NoPlaceForNgm(f"NGM has no place here: {self.why_no_ngm}; the other memories do, so {way}")
        self._ours = ours._replace(ngm=None) if self.why_no_ngm else ours
        surgery, before = Surgery(decoder, partial(_token_rows, decoder, files)), _count_operators(model)
        with well_formed():
            for step in filter(None, self._ours):
                step(model)
        for own in theirs:  # an error in the caller's own code keeps its traceback
            own(model)
        surgery.memory.store(model)
        self.interface, self.memory = decoder.interface, surgery.memory
        self.nodes_added = _count_operators(model) - before
        self.more_layers = self.memory.history_layers - had_layers
        if self.more_layers < 0:
            raise NgmError("nothing would be left of the model's memory; use the original model")

    def alike(self, files: ModelFiles) -> "Graph":
        """Another form of the decoder, with the same memory, since they share their configs."""
        other = Graph(files, files.load(), self.request, self._ours, self._theirs)
        if other.why_no_ngm:
            raise NoPlaceForNgm(f"NGM has no place here: {other.why_no_ngm}")
        if other.interface.states and other.memory.history_layers != self.memory.history_layers:
            raise NgmError(f"its cache is not like that of {self.files.graph.name}")
        return other

    def _take_out_memory(self) -> int:
        """Returns the number of its history layers."""
        if (memory := Memory.of(self.model)) is None:
            return 0
        if memory.passes and not self._theirs:
            raise NgmError(f"the model holds {memory.passes[0]}, a pass of your own; give it again in Python")
        before = list(self.model.graph.initializers.values())
        with well_formed():
            remove_memory(self.model)
        gone = (value.const_value for value in before if value.name not in self.model.graph.initializers)
        self.removed = [tensor for tensor in gone if isinstance(tensor, ir.ExternalTensor)]
        return memory.history_layers


def _token_rows(decoder: Decoder, files: ModelFiles) -> TokenRows:
    from ngm_onnx.runtime.embedder import Embedder  # it needs a runtime

    embedder, is_text = Embedder(files), Spelling(files.folder, vocabulary_of(decoder)).is_text
    known = embedder(np.flatnonzero(is_text), COLUMNS)
    rows = np.zeros((len(is_text), known.shape[1]), np.float32)
    rows[is_text] = known
    return TokenRows(rows, is_text)


def _count_operators(model: ir.Model) -> int:
    return sum(node.op_type != "Constant" for node in model.graph.all_nodes())
