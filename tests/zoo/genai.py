"""onnxruntime-genai's model builder, in a process of its own environment that starts once and is kept."""

import io
import json
import runpy
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path

from tests import zoo
from tests.worker import Worker
from tests.zoo.architectures import LAYERS
from tests.zoo.cache import builder_python


def build(arch, folder, precision="fp32", provider="cpu", **options):
    with tempfile.TemporaryDirectory() as scratch:
        arguments = ["-i", zoo.checkpoint(arch), "-o", folder, "-p", precision, "-e", provider, "-c", scratch]
        arguments += ["--extra_options", "hf_token=false", *(f"{k}={v}" for k, v in options.items())]
        call(_run_builder, list(map(str, arguments)))


def build_with_int8_cache(arch, folder):
    scales = Path(folder, "scales.json")
    scales.write_text(json.dumps({"scales": {"k_scales": [0.03] * LAYERS, "v_scales": [0.03] * LAYERS}}))
    build(arch, folder, kv_cache_quant_scheme="int8_per_tensor", kv_cache_scale_file=scales)
    scales.unlink()


def build_with_position_ids(arch, folder):
    """fp32, with attention that takes its rotary positions from an input."""
    import onnx_ir as ir

    build(arch, folder)
    model = ir.load(Path(folder, "model.onnx"))
    model.graph.inputs.append(
        positions := ir.val("position_ids", ir.DataType.INT64, model.graph.inputs[0].shape)
    )
    for node in model.graph:
        if node.op_type == "GroupQueryAttention":
            node.replace_input_with(9, positions)
    ir.save(model, Path(folder, "model.onnx"))


def call(function, *arguments, **options):
    """Call `function` in the builder's environment, where transformers is at version 5."""
    return _worker()(function, *arguments, **options)


@cache
def _worker():
    return Worker(builder_python())


def _run_builder(arguments):
    sys.argv[1:] = arguments
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
