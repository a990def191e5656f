"""A folder in the conventions of transformers.js: one config, and several graphs under `onnx/`.

Those folders are exports that scripts have reworked, and so are these:

    model.onnx        GenAI's builder, with `num_logits_to_keep`, padding as a bias, and two data chunks
    model_fp16.onnx   Optimum's, through ONNX Runtime's fp16 converter: an fp32 cache and clipped residuals
    model_q4.onnx     GenAI's builder, int4
"""

import json
import re
import shutil

import numpy as np
import onnx
import onnx_ir as ir

from tests import zoo
from tests.zoo.architectures import WIDTH


def build(arch, folder):
    shutil.copytree(
        zoo.checkpoint(arch), folder, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True
    )
    (folder / "onnx").mkdir()
    chunks = {"model.onnx": 2, "model_fp16.onnx": 1, "model_q4.onnx": 1}
    models = [
        _keeping_last_logits(_with_attention_bias(ir.load(zoo.model(arch, "genai-fp32")))),
        _in_half_precision(zoo.model(arch)),
        ir.load(zoo.model(arch, "genai-int4")),
    ]
    for model, (name, count) in zip(models, chunks.items(), strict=True):
        for value in (*model.graph.inputs, *model.graph.outputs):
            if value.name.startswith(("past", "present")):
                value.shape = ir.Shape([*value.shape[:3], WIDTH // 4])  # this host takes a symbol for 0
        _save_in_chunks(model, folder / "onnx" / name, count)
    config = json.loads((folder / "config.json").read_text())
    config["transformers.js_config"] = {"use_external_data_format": chunks}
    (folder / "config.json").write_text(json.dumps(config))


def _constant(graph, name, array):
    graph.register_initializer(value := ir.val(name, const_value=ir.tensor(array)))
    return value


def _keeping_last_logits(model):
    graph = model.graph
    head = graph.outputs[0].producer()
    graph.inputs.insert(2, keep := ir.val("num_logits_to_keep", ir.DataType.INT64, []))
    graph.outputs[0].shape = ir.Shape(["batch_size", "num_logits_to_keep", graph.outputs[0].shape[-1]])
    zero, one, end = (_constant(graph, f"keep_{n}", np.array([n])) for n in (0, 1, 2**62))
    start = ir.node("Sub", [zero, keep])
    kept = ir.node("Slice", [head.inputs[0], start.outputs[0], end, one])
    graph.insert_before(head, [start, kept])
    head.replace_input_with(0, kept.outputs[0])
    return model


def _with_attention_bias(model):
    """GroupQueryAttention then keeps padding in its cache, and so can take it on the left."""
    graph, (ids, mask) = model.graph, model.graph.inputs[:2]
    constants = {"one": 1, "axes": [1, 2], "middle": [1, 3], "blocked": np.float32(1e9)}
    one, axes, middle, blocked = (_constant(graph, k, np.array(v)) for k, v in constants.items())

    def op(kind, *inputs, **attributes):
        graph.append(node := ir.node(kind, inputs, attributes))
        return node.outputs[0]

    penalty = op("Mul", op("Cast", op("Sub", mask, one), to=ir.DataType.FLOAT), blocked)
    bias = op("Expand", op("Unsqueeze", penalty, axes), op("Shape", op("Unsqueeze", ids, middle)))
    last = op("Expand", op("Sub", op("Shape", mask, start=1), one), op("Shape", mask, end=1))
    last = op("Cast", last, to=ir.DataType.INT32)
    for node in graph:
        if node.op_type == "GroupQueryAttention":
            node.resize_inputs(max(11, len(node.inputs)))
            node.replace_input_with(5, last)
            node.replace_input_with(10, bias)
    graph.sort()
    return model


def _in_half_precision(path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = ir.from_proto(convert_float_to_float16(onnx.load(path), keep_io_types=True))
    model.graph.sort()
    limits = [_constant(model.graph, f"clip_{n}", np.array(n, np.float16)) for n in (-65504, 65504)]
    for node in [node for node in model.graph if re.fullmatch(r"/model/layers\.\d+/Add(_1)?", node.name)]:
        uses = tuple(node.outputs[0].uses())
        model.graph.insert_after(node, clip := ir.node("Clip", [node.outputs[0], *limits]))
        for user, index in uses:
            user.replace_input_with(index, clip.outputs[0])
    return model


def _save_in_chunks(model, path, count):
    weights = [value for value in model.graph.initializers.values() if value.const_value.nbytes > 1024]
    ir.external_data.load_to_model(model)
    for index in range(count):
        name = f"{path.name}_data" + (f"_{index}" if index else "")
        chunk = weights[index::count]
        tensors = ir.external_data.convert_tensors_to_external(
            [v.const_value for v in chunk], path.parent, name
        )
        for value, tensor in zip(chunk, tensors, strict=True):
            value.const_value = tensor
    ir.save(model, path)
