"""onnxruntime-genai's model builder, in a process of its own environment that starts once and is kept."""

import io
import json
import runpy
import shutil
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from unittest import mock

from tests import zoo
from tests.worker import Worker
from tests.zoo.architectures import ARCHITECTURES, LAYERS
from tests.zoo.cache import builder_python


def build(arch, folder, precision="fp32", provider="cpu", **options):
    with tempfile.TemporaryDirectory() as scratch:
        arguments = ["-i", zoo.checkpoint(arch), "-o", folder, "-p", precision, "-e", provider, "-c", scratch]
        arguments += ["--extra_options", "hf_token=false", *(f"{k}={v}" for k, v in options.items())]
        call(_run_builder, list(map(str, arguments)))


def build_gemma4(arch, folder):
    """The builder takes only the whole model's checkpoint."""
    with tempfile.TemporaryDirectory() as scratch:
        call(_build_gemma4, zoo.checkpoint(arch), Path(scratch), folder)


def _build_gemma4(checkpoint, whole, folder):
    import transformers
    from safetensors.torch import load_file, save_file

    shutil.copytree(checkpoint, whole, dirs_exist_ok=True)
    weights = load_file(checkpoint / "model.safetensors")
    save_file(
        {k.replace("model.", "model.language_model.", 1): v for k, v in weights.items()},
        whole / "model.safetensors",
    )
    # It also reads some settings in the form that they had before transformers made them per-layer.
    old_form = {"allow_global_per_layer_attribute_access": True}
    text = json.loads((checkpoint / "config.json").read_text()) | old_form
    config = {"model_type": "gemma4_unified", "architectures": ["Gemma4UnifiedForConditionalGeneration"]}
    (whole / "config.json").write_text(json.dumps(config | old_form | {"text_config": text}))
    settings = ARCHITECTURES["gemma4"][1]
    with mock.patch.multiple(
        transformers.Gemma4UnifiedConfig,
        create=True,
        **{name: settings[name] for name in ("global_head_dim", "num_global_key_value_heads")},
    ):
        arguments = ["-i", whole, "-o", folder, "-p", "fp32", "-e", "cpu", "-c", whole / "cache"]
        _run_builder([*map(str, arguments), "--extra_options", "hf_token=false"])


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
