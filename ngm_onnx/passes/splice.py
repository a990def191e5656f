"""The base class of our passes and of a user's own: what can be read from a decoder, and changed in it."""

import abc
from collections.abc import Callable
from functools import cached_property, partial

import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.finder import Body, Decoder, find_decoder
from ngm_onnx.decoder.memory import HOOK, PREFIX, Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.passes import positions, trial
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.history import History
from ngm_onnx.passes.history_layers import HistoryLayers

_FP32 = ir.DataType.FLOAT


class Splice(Builder):
    """One decoder graph, open for changes. But for the logits, its values are fp32, int64 or bool."""

    def __init__(self, surgery: "Surgery", body: Body) -> None:
        super().__init__(surgery.decoder.model, body.graph)
        self.decoder = surgery.decoder
        self.num_layers, self.hidden_size = self.decoder.num_layers, self.decoder.hidden_size
        self._surgery, self._body = surgery, body
        self._parts = [list(layer.parts) for layer in body.layers]
        self._widest: tuple[int, ir.Value, ir.Value] | None = None
        self._samples: dict[ir.Value, trial.Sample] = {}
        self._checking = False
        self._logits_index = list(self.model.graph.outputs).index(self.decoder.interface.logits)
        if body.graph is not self.model.graph:
            self._logits_index = self.decoder.interface.logits.index() or 0

    def recent_ids(self, size: int) -> tuple[ir.Value, ir.Value]:
        """[batch, position, size]: each position's token and those before it, newest first, with padding
        skipped; and whether each exists, which it does not before the first token."""
        if self.decoder.interface.takes_embeddings:
            raise NgmError("this decoder takes inputs_embeds, so it never sees token ids")
        ids, seen = self._window(size)
        return self._sample(ids, ir.DataType.INT64, trial.BATCH, trial.POSITIONS, size), seen

    def recent_embeddings(self, size: int) -> tuple[ir.Value, ir.Value]:
        """As `recent_ids`, with each token's row of the embedding: [batch, position, size, width]."""
        embedding = self._body.embedding
        tokens, seen = self._window(size)
        rows = self.add(*embedding.lookup(tokens)) if embedding.nodes else tokens
        rows = self.cast(rows, embedding.dtype, _FP32)
        return self._sample(rows, _FP32, trial.BATCH, trial.POSITIONS, size, self.hidden_size), seen

    def add_to_stream(self, layer: int, term: Callable[[ir.Value], ir.Value]) -> None:
        """After a layer, add `term(h)` to the stream. Both are [batch * position, 1, width]."""
        if not 0 <= layer < self.num_layers:
            raise NgmError(f"layer {layer} is out of range: the model has layers 0 to {self.num_layers - 1}")
        output, parts = self._body.layers[layer], self._parts[layer]
        readers = [(output.skip_norm, 0)] if output.skip_norm else list(parts[0].uses())
        h = parts[0]
        for part in parts[1:]:
            h = self.op("Add", h, part)
        flat = self.cast(self.op("Reshape", h, [-1, 1, self.hidden_size]), output.dtype, _FP32)
        flat.name = self.name("", positions.FLAT)
        added = self._apply(
            term, self._sample(flat, _FP32, trial.BATCH * trial.POSITIONS, 1, self.hidden_size)
        )
        added = self.op("Reshape", self.cast(added, _FP32, output.dtype), self.op("Shape", h))
        parts[0] = self._hook(f"layer.{layer}", self.op("Add", parts[0], added))
        for node, index in readers:
            node.replace_input_with(index, parts[0])

    def replace_logits(self, change: Callable[[ir.Value], ir.Value]) -> None:
        """Output `change(logits)`, whose last node must take the logits as its first input."""
        old = self.graph.outputs[self._logits_index]
        logits = self.decoder.interface.logits
        shape = trial.BATCH, trial.POSITIONS, flow.static_dim(logits, -1)
        new = self._apply(change, self._sample(old, flow.dtype_of(logits) or _FP32, *shape))
        if new is old or (last := new.producer()) is None or last.inputs[:1] != (old,):
            raise NgmError("the last node must take the logits as its first input, as in logits + term")
        self._hook("logits", new)
        name, old.name = old.name, self.name("base_logits")
        new.name, new.type, new.shape = name, old.type, old.shape
        self.graph.outputs[self._logits_index] = new
        if self.decoder.interface.gives_last_logits:
            positions.cut_sources(self, new, old, self.decoder.interface.tokens, partial(self._last, old))

    def _last(self, logits: ir.Value, value: ir.Value) -> ir.Value:
        """As many of a value's last positions as there are logits."""
        kept = self.op("Slice", self.op("Shape", logits), [1], [2])
        return self.op("Slice", value, self.op("Neg", kept), [2**31 - 1], [1])

    @cached_property
    def _history(self) -> History:
        return History(self._surgery.history_layers, self, self.hidden_size)

    def _window(self, size: int) -> tuple[ir.Value, ir.Value]:
        if self._widest is None or self._widest[0] < size:
            self._widest = (size, *self._history.window(size))
            for value in self._widest[1:]:
                value.name = self.name("", positions.BY_POSITION)
        widest, tokens, seen = self._widest
        if widest > size:
            tokens, seen = (self.op("Slice", value, [0], [size], [2]) for value in (tokens, seen))
        return tokens, self._sample(seen, ir.DataType.BOOL, trial.BATCH, trial.POSITIONS, size)

    def _sample(self, value: ir.Value, dtype: ir.DataType, *shape: int | None) -> ir.Value:
        self._samples[value] = dtype, list(shape)
        return value

    def _apply(self, function: Callable[[ir.Value], ir.Value], value: ir.Value) -> ir.Value:
        result = function(value)
        if self._checking:
            trial.check(self.model, self._samples, result, like=value)
        return result

    def _hook(self, label: str, value: ir.Value) -> ir.Value:
        node = value.producer()
        assert node is not None
        node.name = self.name(label, HOOK)
        return value


class Surgery:
    """What the passes on one model share. The finder runs once, since a splice changes what it would see."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.memory = decoder, Memory(decoder.num_layers)
        self.splices = [Splice(self, body) for body in decoder.bodies]
        decoder.model.meta[PREFIX + "surgery"] = self

    @staticmethod
    def on(model: ir.Model) -> "Surgery":
        return model.meta.get(PREFIX + "surgery") or Surgery(find_decoder(model))

    @cached_property
    def history_layers(self) -> HistoryLayers:
        layers = HistoryLayers(self.decoder)
        self.memory.history_layers = len(layers.layers)
        return layers


class SplicePass(ir.passes.InPlacePass):
    """An onnx_ir pass on a decoder. Override `splice`, which runs once for each decoder in the file."""

    @abc.abstractmethod
    def splice(self, into: Splice) -> None: ...

    def record(self, memory: Memory) -> None:
        """Note in the model's metadata what was added."""
        memory.passes.append(type(self).__name__)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        surgery = Surgery.on(model)
        for splice in surgery.splices:
            splice._checking = not self.splice.__module__.startswith("ngm_onnx.")
            self.splice(splice)
        self.record(surgery.memory)
        surgery.memory.store(model)
        model.graph.sort()
        return ir.passes.PassResult(model, modified=True)
