"""Whether a memory would survive where a folder shows that the model will run."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from ngm_onnx.decoder.files import ModelFiles, dig
from ngm_onnx.errors import NgmError

_RUN_GRAPHS_AS_WRITTEN = ("cpu", "cuda", "dml", "webgpu")
_CAPTURE_OPTIONS = ("enable_cuda_graph", "enable_graph_capture", "enableGraphCapture")


def check_hosting(files: ModelFiles) -> None:
    decoder = dig(files.config("genai_config.json"), "model", "decoder")
    if dig(decoder, "pipeline"):
        raise NgmError("genai_config.json splits the decoder into a pipeline, and the memory needs one graph")
    session = dig(decoder, "session_options")
    for name, options in _providers(session):
        if name.lower().removesuffix("executionprovider") not in _RUN_GRAPHS_AS_WRITTEN:
            raise NgmError(
                f"genai_config.json names the provider {name}, which compiles the graph and may round or "
                "take over its cache, where the memory keeps exact token ids; build the folder for cpu, "
                "cuda, dml or webgpu"
            )
        if _is_on(dig(options, "kvCacheQuantizationBits")):
            raise NgmError(
                "genai_config.json sets kvCacheQuantizationBits, which rounds every cache layer, and the "
                "memory keeps exact token ids in one; remove that option"
            )
        captures = name.lower() == "dml" or any(_is_on(dig(options, key)) for key in _CAPTURE_OPTIONS)
        if captures and dig(session, "graph_optimization_level") == "ORT_DISABLE_ALL":
            raise NgmError(
                "genai_config.json turns graph capture on and optimisation off, but a captured memory needs "
                "its constants worked out as it loads; set graph_optimization_level to ORT_ENABLE_BASIC"
            )


def check_graph(graph: ir.Graph) -> None:
    """Hosts of encoder-decoders that cannot carry one more cache layer, where the graph shows them."""
    names = {str(value.name) for value in graph.inputs}
    if any(node.op_type.endswith("BeamSearch") for node in graph):
        raise NgmError(
            "this graph runs ONNX Runtime's BeamSearch operator, which keeps the cache to itself; export "
            "the encoder and the decoder as graphs of their own"
        )
    if "in_n_layer_self_k_cache" in names:
        raise NgmError(
            "this is sherpa-onnx's decoder, whose host keeps all layers in one cache of a fixed size, and so "
            "cannot carry the history; export the model with Optimum, or GenAI's builder"
        )
    if "cache_indirection" in names or {"past_sequence_length", "past_key_cross_0"} <= names:
        raise NgmError(
            "this Whisper is built for GenAI's shared cache on CUDA, which follows beams by "
            "cache_indirection, as the history cannot; build it with GenAI's own builder"
        )


def _providers(session: Any) -> Iterator[tuple[str, Any]]:
    entries = dig(session, "provider_options")
    for entry in entries if isinstance(entries, list) else ():
        yield from entry.items() if isinstance(entry, dict) else ()


def _is_on(value: Any) -> bool:
    return str(value).lower() not in ("none", "", "0", "false")
