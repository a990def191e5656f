"""`inspect`: what the finder sees in a model."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.config import stated_layer_counts
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.finder import find_decoder, well_formed
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import Memory, has_memory
from ngm_onnx.errors import NoPlaceForNgm
from ngm_onnx.folders import StrPath


@dataclass
class Summary:
    model: Path
    opset: int
    num_layers: int
    vocab_size: int | None
    cache: str
    has_memory: bool
    memory: Memory | None
    """None also where another tool has dropped the record of a memory."""
    has_encoder: bool
    why_no_ngm: str | None
    """If NGM has no place, some of the rest is not known."""
    hidden_size: int | None = None
    embedding: str | None = None
    embedding_dtype: str | None = None
    stream_dtype: str | None = None


def inspect(model: StrPath) -> Summary:
    """Describe an .onnx file or its folder. For a transformed model, the figures are its base's."""
    files = ModelFiles.find(model)
    loaded = files.load()
    memory, transformed = Memory.of(loaded), has_memory(loaded)
    with well_formed():
        remove_memory(loaded)
        decoder = find_decoder(loaded, None if transformed else stated_layer_counts(files))
        body, found = (
            decoder.bodies[0],
            Summary(
                model=files.graph,
                opset=loaded.opset_imports[""],
                num_layers=decoder.num_layers,
                vocab_size=flow.static_dim(decoder.interface.logits, -1),
                cache=_describe_cache(decoder.interface),
                has_memory=transformed,
                memory=memory,
                has_encoder=bool(decoder.interface.encoded),
                why_no_ngm=decoder.why_no_ngm(),
            ),
        )
        with suppress(NoPlaceForNgm):
            found.hidden_size, found.embedding = body.embedding.width, str(body.embedding)
            found.embedding_dtype = body.embedding.dtype.numpy().name
            found.stream_dtype = body.layers[0].dtype.numpy().name
        return found


def _describe_cache(interface: Interface) -> str:
    if not (layers := interface.cache_layers()):
        return f"{len(interface.states)} tensors of an unknown layout" if interface.states else "none"
    state = layers[-1][0]
    heads, size = state.row_shape
    kind = "shared or growing" if state.can_share else "growing"
    return f"{len(layers)} layers of {heads} heads x {size}, {flow.dtype_of(state.declared).numpy()}, {kind}"
