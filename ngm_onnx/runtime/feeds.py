"""The inputs of one step, other than the cache."""

import numpy as np

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import PREFIX
from ngm_onnx.errors import NgmError


class Feeds:
    """Makes each input in the type and rank that a graph declares."""

    def __init__(self, interface: Interface) -> None:
        self._inputs = {
            name: (flow.dtype_of(value).numpy(), flow.rank_of(value), flow.static_dim(value, 0))
            for name, value in interface.inputs.items()
            if not name.startswith(PREFIX)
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
                case "use_cache_branch":
                    array = np.array([mask.shape[1] > new])
                case "num_logits_to_keep" | "logits_to_keep":
                    array = np.full([1] * (rank or 0), new)
                case "token_type_ids":
                    array = np.zeros(tokens.shape[:2])
                case _:
                    raise NgmError(f"the model takes {name}, which only its own app can supply")
            feeds[name] = np.asarray(array, dtype, order="C")
        return feeds
