"""`inspect`: what the finder sees in a model."""

from dataclasses import dataclass
from pathlib import Path

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.config import stated_layer_counts
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.finder import find_decoder, well_formed
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import Memory, has_memory
from ngm_onnx.folders import StrPath


@dataclass(frozen=True)
class Summary:
    model: Path
    opset: int
    num_layers: int
    hidden_size: int
    vocab_size: int | None
    embedding: str
    embedding_dtype: str
    stream_dtype: str
    cache: str
    has_memory: bool
    memory: Memory | None
    """None also where another tool has dropped the record of a memory."""


def inspect(model: StrPath) -> Summary:
    """Describe an .onnx file or its folder. For a transformed model, the figures are its base's."""
    files = ModelFiles.find(model)
    loaded = files.load()
    memory, transformed = Memory.of(loaded), has_memory(loaded)
    with well_formed():
        remove_memory(loaded)
        decoder = find_decoder(loaded, None if transformed else stated_layer_counts(files))
        body = decoder.bodies[0]
        return Summary(
            model=files.graph,
            opset=loaded.opset_imports[""],
            num_layers=len(body.layers),
            hidden_size=decoder.hidden_size,
            vocab_size=flow.static_dim(decoder.interface.logits, -1),
            embedding=str(body.embedding),
            embedding_dtype=body.embedding.dtype.numpy().name,
            stream_dtype=body.layers[0].dtype.numpy().name,
            cache=_describe_cache(decoder.interface),
            has_memory=transformed,
            memory=memory,
        )


def _describe_cache(interface: Interface) -> str:
    if not (layers := interface.cache_layers()):
        return f"{len(interface.states)} tensors of an unknown layout" if interface.states else "none"
    state = layers[-1][0]
    heads, size = state.row_shape
    kind = "shared or growing" if state.can_share else "growing"
    return f"{len(layers)} layers of {heads} heads x {size}, {flow.dtype_of(state.declared).numpy()}, {kind}"
