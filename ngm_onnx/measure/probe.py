"""A model with NGM after every layer, whose scales are inputs and whose insides are outputs."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder.finder import well_formed
from ngm_onnx.decoder.memory import PREFIX, remove_memory
from ngm_onnx.folders import StrPath
from ngm_onnx.measure.scoring import Scorer
from ngm_onnx.passes.ngm import NgmPass
from ngm_onnx.passes.recipe import NgmSettings
from ngm_onnx.passes.splice import Splice, Surgery
from ngm_onnx.runtime.runner import Runner

_SCALES = PREFIX + "scales"


class Insides(NamedTuple):
    """What the graph holds for one window."""

    g: np.ndarray
    """[position, size, width]"""
    h: np.ndarray
    """[layer, position, width]"""
    gates: np.ndarray
    """[layer, position, size]"""

    def relative_terms(self) -> np.ndarray:
        """[layer, position]: the length of what NGM would add at scale 1, over the stream's."""
        terms = np.einsum("lpn,pne->lpe", self.gates, self.g)
        return np.linalg.norm(terms, axis=-1) / np.maximum(np.linalg.norm(self.h, axis=-1), 1e-12)


class Probe:
    """Loads the weights once, for any layers, any of the sizes in `settings`, and any scale.

    A memory that the model already has is taken out first.
    """

    def __init__(self, model: StrPath, settings: NgmSettings, device: str = "cpu") -> None:
        self.sizes = settings.ngrams
        self._pass = _ProbePass(settings)
        self.scorer = Scorer(Runner(model, device, self._pass.edit))
        self.num_layers = self._pass.num_layers
        self.use(None)

    def use(self, settings: NgmSettings | None) -> None:
        """From now on the scorer is that of `transform` with these settings, or that of the base."""
        scales = np.zeros((self.num_layers, len(self.sizes)), np.float32)
        if settings:
            columns = [self.sizes.index(size) for size in settings.ngrams]
            scales[np.ix_(settings.layers_of(self.num_layers), columns)] = settings.scale
        self.scorer.inputs = {_SCALES: scales}

    def look(self, ids: np.ndarray) -> Insides:
        decoding = self.scorer.runner.start(len(ids), outputs=self._pass.outputs)
        decoding.inputs = self.scorer.inputs
        decoding.step(ids[None], keep=1)
        g, *others = decoding.outputs.values()
        return Insides(g, np.stack(others[::2])[:, :, 0], np.stack(others[1::2])[:, :, 0])


class _ProbePass(NgmPass):
    def edit(self, model: ir.Model) -> None:
        with well_formed():
            remove_memory(model)
            decoder = Surgery.on(model).decoder
            self.num_layers = decoder.num_layers
            self.settings = replace(self.settings, layers=tuple(range(self.num_layers)), scale=1.0)
            self._scales = ir.val(_SCALES, ir.DataType.FLOAT, [self.num_layers, len(self.settings.ngrams)])
            model.graph.inputs.append(self._scales)
            self._watched: dict[Splice, list[ir.Value]] = defaultdict(list)
            self(model)
            self._add_outputs(model, decoder.interface.logits)

    def vectors(self, into: Splice) -> ir.Value:
        self._watched[into].append(g := super().vectors(into))
        return g

    def gate(self, into: Splice, layer: int, h: ir.Value, directions: ir.Value) -> ir.Value:
        gate = super().gate(into, layer, h, directions)
        self._watched[into] += [h, gate]
        return into.op("Mul", gate, into.op("Gather", self._scales, layer))

    def _add_outputs(self, model: ir.Model, logits: ir.Value) -> None:
        for into, watched in self._watched.items():
            outputs = [into.op("Identity", value) for value in watched]
            for output in outputs:
                output.dtype = ir.DataType.FLOAT
            into.graph.outputs.extend(outputs)
        if len(self._watched) > 1 and (switch := logits.producer()):  # a merged export's If
            switch.resize_outputs(len(switch.outputs) + len(outputs))
            outputs = list(switch.outputs[-len(outputs) :])
            for output in outputs:
                output.name, output.dtype = into.name("probe"), ir.DataType.FLOAT
            model.graph.outputs.extend(outputs)
        self.outputs = [str(output.name) for output in outputs]
