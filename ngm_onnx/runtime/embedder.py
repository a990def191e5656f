"""The graph beside a vision-language decoder that turns ids into its `inputs_embeds`."""

import numpy as np

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.belongings import companion_graphs
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.errors import NgmError, refusing
from ngm_onnx.runtime.providers import open_session

_IDS, _EMBEDDINGS = "input_ids", "inputs_embeds"
_IDS_AT_ONCE = 2048


class Embedder:
    def __init__(self, decoder: ModelFiles) -> None:
        graphs = companion_graphs(decoder, has_encoder=False, takes_embeddings=True)
        for files in sorted(graphs, key=lambda files: (len(files.name.precision), files.graph)):
            model = files.load()
            inputs = flow.required_inputs(model.graph)
            if _IDS in inputs and any(value.name == _EMBEDDINGS for value in model.graph.outputs):
                self._inputs, self._session = inputs, open_session(model, "cpu")
                return
        raise NgmError(
            "this decoder takes inputs_embeds, so it never sees token ids, and no graph beside it makes "
            "those from input_ids"
        )

    def __call__(self, ids: np.ndarray, columns: int | None = None) -> np.ndarray:
        """[token, column] in fp32, for ids that stand for text: any features of images are left empty."""
        feeds = {
            name: np.zeros(
                [n if isinstance(n, int) else 0 for n in value.shape or ()], flow.dtype_of(value).numpy()
            )
            for name, value in self._inputs.items()
        }
        parts = []
        for start in range(0, len(ids), _IDS_AT_ONCE):
            feeds[_IDS] = ids[None, start : start + _IDS_AT_ONCE].astype(feeds[_IDS].dtype)
            with refusing("ONNX Runtime failed to run the graph that embeds ids"):
                parts.append(self._session.run([_EMBEDDINGS], feeds)[0][0, :, :columns].astype(np.float32))
        return np.concatenate(parts)
