"""A model with NGM after every layer, whose scales are inputs and whose insides are outputs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder.finder import well_formed
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.decoder.memory import PREFIX
from ngm_onnx.folders import StrPath
from ngm_onnx.measure.scoring import Scorer
from ngm_onnx.passes.ngm import NgmPass
from ngm_onnx.passes.settings import NgmSettings
from ngm_onnx.passes.splice import Splice, Surgery
from ngm_onnx.passes.taps import tap_exposed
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
        h, gates = ([f"{name}.{layer}" for layer in range(self.num_layers)] for name in ("h", "gate"))
        decoding = self.scorer.runner.start(len(ids), outputs=["g", *h, *gates])
        decoding.inputs = self.scorer.inputs
        decoding.step(ids[None], keep=1)
        seen = decoding.outputs
        return Insides(
            seen["g"][0], *(np.stack([seen[name][0, :, 0] for name in names]) for names in (h, gates))
        )


class _ProbePass(NgmPass):
    def edit(self, model: ir.Model) -> None:
        with well_formed():
            remove_memory(model)
            self.num_layers = Surgery.on(model).decoder.num_layers
            self.settings = replace(self.settings, layers=tuple(range(self.num_layers)), scale=1.0)
            self._scales = ir.val(_SCALES, ir.DataType.FLOAT, [self.num_layers, len(self.settings.ngrams)])
            model.graph.inputs.append(self._scales)
            self(model)
            tap_exposed(model)

    def gate(self, into: Splice, layer: int, h: ir.Value, unit_g: ir.Value) -> ir.Value:
        return into.op("Mul", super().gate(into, layer, h, unit_g), into.op("Gather", self._scales, layer))
