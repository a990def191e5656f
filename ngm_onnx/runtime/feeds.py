"""The inputs of one step, other than the cache."""

import numpy as np

from ngm_onnx.decoder import branches, flow
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import PREFIX
from ngm_onnx.errors import NgmError

Encoded = dict[str, np.ndarray]
"""What an encoder made of a source, under the names of the decoder's inputs."""


class Feeds:
    """Makes each input in the type and rank that a graph declares."""

    def __init__(self, interface: Interface) -> None:
        self._inputs = {
            name: (flow.dtype_of(value).numpy(), flow.rank_of(value), flow.static_dim(value, 0))
            for name, value in interface.inputs.items()
            if not name.startswith(PREFIX)
        }
        self.names = set(self._inputs)
        self._dims = {name: list(value.shape or ()) for name, value in interface.inputs.items()}
        self._token_dims = list(interface.tokens.shape or ())[:2]
        self.makes_up_floats = False
        """Whether an unknown input, such as an adapter's weights, gets zeros. That serves a check."""
        self._encoded = {str(value.name): flow.dtype_of(value).numpy() for value in interface.encoded}

    def from_encoder(self, encoded: Encoded) -> Encoded:
        dtypes = self._encoded
        return {
            name: np.asarray(array, dtypes[name], order="C")
            for name, array in encoded.items()
            if name in dtypes
        }

    def __call__(self, tokens: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
        """`tokens` are the step's ids or embeddings; `mask` covers them and all tokens before them."""
        new = tokens.shape[1]
        feeds: dict[str, np.ndarray] = {}
        for name, (dtype, rank, first_dim) in self._inputs.items():
            match name:
                case "input_ids" | "inputs_embeds" if rank in (None, tokens.ndim):
                    array = tokens
                case "attention_mask":
                    array = mask
                case "position_ids":
                    array = np.maximum(mask.cumsum(1)[:, -new:] - 1, 0)
                    if rank == 3:  # one position for each axis of an image; text has them all equal
                        array = np.broadcast_to(array, (first_dim or 3, *array.shape))
                case "cache_position":
                    array = np.arange(mask.shape[1] - new, mask.shape[1])
                case "write_indices":
                    array = np.full(len(tokens), mask.shape[1] - new)
                case branches.SWITCH:
                    array = np.array([mask.shape[1] > new])
                case "num_logits_to_keep" | "logits_to_keep":
                    array = np.full([1] * (rank or 0), new)
                case "token_type_ids":
                    array = np.zeros(tokens.shape[:2])
                case _ if self.makes_up_floats and dtype.kind == "f":
                    like_tokens = dict(zip(self._token_dims, tokens.shape, strict=False))
                    array = np.zeros(
                        [n if isinstance(n, int) else like_tokens.get(n, 1) for n in self._dims[name]]
                    )
                case _:
                    raise NgmError(f"the model takes {name}, which only its own app can supply")
            feeds[name] = np.asarray(array, dtype, order="C")
        return feeds
