"""The PyTorch model as a yardstick, once it is shown to be the model that the graph was made from."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ngm_onnx.errors import NgmError
from ngm_onnx.measure import reference
from ngm_onnx.measure.verify import survey
from ngm_onnx.measure.verify.metrics import distance, log_softmax
from ngm_onnx.measure.verify.scenarios import Values


class Reference:
    def __init__(self, source: str, encoded: np.ndarray | None) -> None:
        self._model = reference.load(source)
        if self._model.config.is_encoder_decoder != (encoded is not None):
            raise NgmError(f"{source} is another model: only one of the two has an encoder")
        self._run = partial(reference.run, self._model, encoded=encoded)
        self.table: np.ndarray = reference.embedding(self._model).weight.detach().numpy()
        self.num_layers = len(reference.decoder_layers(self._model))

    def logits(self, row: np.ndarray, ngm: Mapping[str, Any] | None = None) -> np.ndarray:
        return self._run(row, **ngm or {}).logits.numpy()

    def mismatches(self, row: np.ndarray, base: Values, layers: list[int], limit: float) -> Iterator[str]:
        """Where the base graph's values for `row` are further from this model's than `limit`."""
        result = self._run(row, hidden_states=True)
        states = [state.numpy() for state in result.hidden_states]
        pairs = {"embedding": (base[survey.EMBEDDING], self.table[row])} if layers and row.ndim == 1 else {}
        for layer in layers:
            stream = base[survey.STREAM.format(layer)]
            pairs[f"output of layer {layer}"] = stream, states[layer]
            distances = [distance(stream, state) for state in states]
            if min(distances) < min(distances[layer], limit):
                yield f"its layer {np.argmin(distances)} is what the graph has as layer {layer}"
        pairs["logits"] = log_softmax(base["logits"]), log_softmax(result.logits.numpy())
        for name, (actual, wanted) in pairs.items():
            if actual.shape != wanted.shape:
                yield f"size of {name} {wanted.shape[1]}, not {actual.shape[1]}"
            elif (apart := distance(actual, wanted)) > limit:
                yield f"{name} {apart:.1%} apart"
