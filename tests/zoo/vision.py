"""A LLaVA folder as transformers.js takes it: a decoder, and graphs that embed ids and images."""

import json
import shutil

import numpy as np
import onnx_ir as ir

from tests import zoo
from tests.zoo.architectures import BOS, WIDTH

IMAGE, PATCHES = BOS, 6
"""The token that stands for an image, and the positions that one takes."""
PIXELS = (1, 3, 8, 16)


def table(arch):
    from safetensors.numpy import load_file

    return load_file(zoo.checkpoint(arch) / "model.safetensors")["model.embed_tokens.weight"]


def build(arch, folder):
    shutil.copytree(
        zoo.checkpoint(arch), folder, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True
    )
    (graphs := folder / "onnx").mkdir()
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": "llava", "image_token_index": IMAGE, "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    decoder = ir.load(zoo.model(arch, "genai-embeds"))
    ir.external_data.load_to_model(decoder)
    for value in (*decoder.graph.inputs, *decoder.graph.outputs):
        if value.name.startswith(("past", "present")):
            value.shape = ir.Shape([*value.shape[:3], WIDTH // 4])  # this host takes a symbol for 0
    ir.save(decoder, graphs / "decoder_model_merged.onnx")
    ids, pixels = (
        ir.val("input_ids", ir.DataType.INT64, ["b", "s"]),
        ir.val("pixel_values", ir.DataType.FLOAT, PIXELS),
    )
    for name, rows in (("embed_tokens", table(arch)), ("embed_tokens_q4", (table(arch) * 8).round() / 8)):
        _save(
            graphs / f"{name}.onnx", "Gather", [rows, ir.val(ids.name, ids.dtype, ids.shape)], "inputs_embeds"
        )
    _save(
        graphs / "vision_encoder.onnx", "Reshape", [pixels, np.array([1, PATCHES, WIDTH])], "image_features"
    )


def _save(path, op_type, operands, output):
    values = [x if isinstance(x, ir.Value) else ir.val("weights", const_value=ir.tensor(x)) for x in operands]
    node = ir.node(op_type, values, outputs=[ir.val(output, ir.DataType.FLOAT, ["b", "s", WIDTH])])
    inputs, weights = ([v for v in values if (v.name == "weights") == wanted] for wanted in (False, True))
    graph = ir.Graph(inputs, node.outputs, nodes=[node], initializers=weights, opset_imports={"": 18})
    ir.save(ir.Model(graph, ir_version=10), path)
