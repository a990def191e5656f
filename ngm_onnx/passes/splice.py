"""The base class of our passes and of a user's own: what can be read from a decoder, and changed in it."""

import abc
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import branches, flow, hooks
from ngm_onnx.decoder.finder import Body, Decoder, find_decoder
from ngm_onnx.decoder.head import final_state
from ngm_onnx.decoder.memory import PREFIX, Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.passes import positions, trial
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.history import History, add_history
from ngm_onnx.passes.history.recovery import TokenRows, recover_ids

_FP32, _INT32, _BOOL = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.BOOL


class Splice(Builder):
    """One decoder graph, open for changes. But for the logits, its values are fp32, int64 or bool."""

    def __init__(self, surgery: "Surgery", body: Body) -> None:
        super().__init__(surgery.decoder.model, body.graph)
        self.decoder = surgery.decoder
        self._surgery, self._body = surgery, body
        self._logits = branches.output_in(body.graph, self.decoder.interface.logits)
        self._hooked: dict[int, ir.Value] = {}
        """For each layer, the output of its latest hook."""
        self.exposed: dict[str, ir.Value] = {}
        """Inner values that `tune` and `inspect` may ask to see, by name."""
        self.recent_text: tuple[int, ir.Value] | None = None
        """The widest that `matching.recent_text` has made, and its size."""
        self._windows: dict[tuple[int, bool], tuple[ir.Value, ir.Value]] = {}
        self._examples: dict[ir.Value, trial.Example] = {}

    @property
    def num_layers(self) -> int:
        return len(self._body.layers)

    @property
    def hidden_size(self) -> int:
        return self._body.embedding.width

    def recent_ids(self, size: int, dtype: ir.DataType = ir.DataType.INT64) -> tuple[ir.Value, ir.Value]:
        """[batch, position, size]: each position's token and those before it, newest first, with padding
        skipped; and whether each exists, which it does not before the first token."""
        ids, seen = self._window(size, of_ids=True)
        return self._example(self.cast(ids, _INT32, dtype), dtype, size), seen

    def recent_embeddings(self, size: int) -> tuple[ir.Value, ir.Value]:
        """As `recent_ids`, with each token's row of the embedding: [batch, position, size, width]."""
        embedding = self._body.embedding
        tokens, seen = self._window(size, of_ids=bool(embedding.nodes))
        if embedding.nodes:
            rows = self.cast(self.add(*embedding.lookup(tokens)), embedding.dtype, _FP32)
        else:
            rows = self.op("Reshape", tokens, [0, 0, size, self.hidden_size])
        return self._example(rows, _FP32, size, self.hidden_size), seen

    def final_state(self) -> ir.Value:
        """[batch, position, width]: what the head turns into logits."""
        state = final_state(
            hooks.base_logits(self.graph, self._logits), self.decoder.interface.gives_one_position
        )
        return self._example(self._give(self.op("Cast", state, to=_FP32), _FP32), _FP32, None)

    def add_to_stream(self, layer: int, term: Callable[[ir.Value], ir.Value]) -> None:
        """After a layer, add `term(h)` to the stream. Both are [batch * position, 1, width]."""

        def by_position(h: ir.Value) -> ir.Value:
            flat = self.op("Reshape", h, [-1, 1, self.hidden_size])
            self._examples[flat] = _FP32, [trial.BATCH * trial.POSITIONS, 1, self.hidden_size]
            return self.op("Reshape", self._apply(term, flat), self.op("Shape", h))

        self.add_by_position(layer, by_position)

    def add_by_position(self, layer: int, term: Callable[[ir.Value], ir.Value]) -> None:
        """As `add_to_stream`, with `h` and the term as [batch, position, 1, width]."""
        if not 0 <= layer < self.num_layers:
            raise NgmError(f"layer {layer} is out of range: the model has layers 0 to {self.num_layers - 1}")
        output = self._body.layers[layer]
        h = stream = self._hooked.get(layer, output.parts[0])
        readers = [(output.skip_norm, 0)] if output.skip_norm else list(stream.uses())
        for part in output.parts[1:]:
            h = self.op("Add", h, part)
        has_positions = flow.rank_of(output.parts[0]) == 3  # a stream may be [batch * position, width]
        if not has_positions:
            h = self.op("Reshape", h, self.op("Shape", self._body.embedding.outputs[0]))
        h = self.op("Unsqueeze", self._give(self.op("Cast", h, to=_FP32), _FP32), [2])
        added = self.cast(
            self._apply(term, self._example(h, _FP32, 1, self.hidden_size)), _FP32, output.dtype
        )
        added = (
            self.op("Squeeze", added, [2])
            if has_positions
            else self.op("Reshape", added, self.op("Shape", stream))
        )
        self._hooked[layer] = self._hook(layer, self.op("Add", stream, added))
        for node, slot in readers:
            node.replace_input_with(slot, self._hooked[layer])

    def replace_logits(self, change: Callable[[ir.Value], ir.Value]) -> None:
        """Output `change(logits)`, whose last node must take the logits as its first input."""
        old, logits = self._logits, self.decoder.interface.logits
        new = self._apply(change, self._example(old, flow.dtype_of(logits), flow.static_dim(logits, -1)))
        if new is old or (last := new.producer()) is None or last.inputs[:1] != (old,):
            raise NgmError("the last node must take the logits as its first input, as in logits + term")
        self._hook(hooks.LOGITS, new)
        name, old.name = old.name, self.name("base_logits")
        new.name, new.type, new.shape = name, old.type, old.shape
        self._logits = self.graph.outputs[self.graph.outputs.index(old)] = new
        if self.decoder.interface.gives_last_logits:
            positions.cut_sources(self, new, old, partial(self._last, old))
        if last.op_type.startswith("Scatter"):
            # Into a graph's output, it starts with a copy, which a captured WebGPU step does not replay.
            # With a node after it, it works in place.
            lowest = np.array(-np.inf, flow.dtype_of(logits).numpy())
            self.replace_logits(lambda scattered: self.op("Max", scattered, lowest))

    def _last(self, logits: ir.Value, value: ir.Value) -> ir.Value:
        """As many of a value's last positions as there are logits."""
        kept = self.op("Slice", self.op("Shape", logits), [1], [2])
        last = self.op("Slice", self.cast(value, value.dtype, _FP32), self.op("Neg", kept), [2**31 - 1], [1])
        return self.cast(last, _FP32, flow.dtype_of(value))

    def _window(self, size: int, of_ids: bool) -> tuple[ir.Value, ir.Value]:
        if (size, of_ids) not in self._windows:
            wider = [window for (other, ids), window in self._windows.items() if other > size and ids]
            if wider and of_ids:
                tokens, seen = (self.op("Gather", value, [*range(size)], axis=2) for value in wider[0])
            else:
                tokens, seen = self._surgery.histories(of_ids)[self.graph].window(size)
            self._windows[size, of_ids] = (
                self._give(tokens, _INT32 if of_ids else _FP32),
                self._example(self._give(seen, _BOOL), _BOOL, size),
            )
        return self._windows[size, of_ids]

    def _give(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Mark a [batch, position, n] value as one that passes start from."""
        value.name, value.dtype = self.name("", positions.GIVEN), dtype
        return value

    def _example(self, value: ir.Value, dtype: ir.DataType, *per_position: int | None) -> ir.Value:
        self._examples[value] = dtype, [trial.BATCH, trial.POSITIONS, *per_position]
        return value

    def _apply(self, function: Callable[[ir.Value], ir.Value], value: ir.Value) -> ir.Value:
        result = function(value)
        trial.check(self.model, self._examples, result, like=value)
        return result

    def _hook(self, place: hooks.Place, value: ir.Value) -> ir.Value:
        node = value.producer()
        assert node is not None
        node.name = self.name("", hooks.name_prefix(place))
        return value


class Surgery:
    """What the passes on one model share. The finder runs once, since a splice changes what it would see."""

    def __init__(self, decoder: Decoder, token_rows: Callable[[], TokenRows] | None = None) -> None:
        """`token_rows` is asked if a pass wants ids from a decoder that is given embeddings."""
        self.decoder, self.memory, self._token_rows = decoder, Memory(decoder.num_layers), token_rows
        self._histories: dict[bool, dict[ir.Graph, History]] = {}
        self.splices = [Splice(self, body) for body in decoder.bodies]
        decoder.model.meta[PREFIX + "surgery"] = self

    @staticmethod
    def on(model: ir.Model) -> "Surgery":
        return model.meta.get(PREFIX + "surgery") or Surgery(find_decoder(model))

    def histories(self, of_ids: bool) -> dict[ir.Graph, History]:
        """The model gets its history layers when a pass first asks for recent ids, or embeddings."""
        if of_ids not in self._histories:
            ids = self._recovered_ids() if of_ids and self.decoder.interface.takes_embeddings else None
            self._histories[of_ids], layers = add_history(self.decoder, self.memory.history_layers, ids)
            self.memory.history_layers += layers
        return self._histories[of_ids]

    def _recovered_ids(self) -> dict[ir.Graph, ir.Value]:
        if self._token_rows is None:
            raise NgmError("this decoder takes inputs_embeds, so it never sees token ids")
        known, embeddings = self._token_rows(), self.decoder.interface.tokens
        return {into.graph: recover_ids(into, embeddings, known) for into in self.splices}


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
            self.splice(splice)
        self.record(surgery.memory)
        surgery.memory.store(model)
        model.graph.sort()
        return ir.passes.PassResult(model, modified=True)
