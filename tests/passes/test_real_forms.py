"""The models that people have: new architectures, static quantisation, fixed shapes and adapters."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import ngm_onnx
from ngm_onnx import NgmError
from tests import speech, zoo
from tests.driver import Driver
from tests.parity import FP32, IDS, NGM, assert_parity, assert_parity_however_fed, expected, transformed
from tests.zoo import static

FIXED = ["optimum-fixed", "optimum-fixed-nocache", "appended-1", "appended-4", "scattered-1", "scattered-4"]


def edited(folder, change, form="optimum"):
    change(model := ir.load(path := zoo.copy("llama", form, folder / "source")))
    model.graph.sort()
    ir.save(model, path)
    return path


def constant(graph, name, array):
    graph.register_initializer(value := ir.val(name, const_value=ir.tensor(array, name=name)))
    return value


def insert_after(value, *steps):
    """Readers of `value` get what the (operator, further inputs) steps make of it."""
    readers, graph, new = value.uses(), value.graph, value
    for op_type, others in steps:
        graph.append(node := ir.node(op_type, [new, *others]))
        new = node.outputs[0]
    for node, slot in readers:
        node.replace_input_with(slot, new)


def output_of(model, name):
    return next(node for node in model.graph if node.name.endswith(name)).outputs[0]


@pytest.mark.parametrize(
    ("arch", "form"),
    [("gemma4", "genai-gemma4"), ("gemma4-sharing", "dynamo"), ("gemma4-sharing", "dynamo-nocache")],
)
def test_a_scaled_stream_shared_caches_and_embeddings_for_each_layer(tmp_path, arch, form):
    path, ids = transformed(zoo.model(arch, form), tmp_path), np.array([IDS])
    decoding = ngm_onnx.Runner(path).start(len(IDS))
    steps = [decoding.step(part)[0] for part in np.split(ids, [7, 8, 9], axis=1)]
    assert_parity(np.concatenate(steps), expected(arch, IDS))


def test_after_shared_caches_the_history_has_the_number_that_hosts_look_for(tmp_path):
    inputs = Driver(transformed(zoo.model("gemma4-sharing", "dynamo"), tmp_path)).inputs
    assert [name for name in inputs if name.endswith(".key")] == [
        f"past_key_values.{n}.key" for n in range(3)
    ]


@pytest.mark.parametrize("form", ["qdq", "qdq-dedicated", "qoperator"])
def test_static_quantisation_adds_no_error_of_its_own(tmp_path, form):
    source, (wanted, base) = zoo.model("llama", form), expected("llama", IDS, scale=1)
    path, before = transformed(source, tmp_path, scale=1), Driver(source).logits([IDS])[0]
    rounding = np.abs(before - base).mean()
    assert np.abs(before - wanted).mean() > 1.3 * rounding
    for chunks in (None, [1] * len(IDS)):
        assert np.abs(Driver(path).logits([IDS], chunks=chunks)[0] - wanted).mean() < 1.1 * rounding
    path = speech.transformed(source, tmp_path).model
    found = ngm_onnx.verify(path, zoo.checkpoint("llama"), ["cpu"])
    assert found.failures == [] and len(found.comparisons) == 4


def test_verify_knows_int4_behind_dequantizelinear(tmp_path):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    path = zoo.copy("llama", "optimum", tmp_path / "source")
    config = nbits.DefaultWeightOnlyQuantConfig(32, True, quant_format=QuantFormat.QDQ)
    (quantiser := nbits.MatMulNBitsQuantizer(str(path), algo_config=config)).process()
    quantiser.model.save_model_to_file(str(path))
    assert ngm_onnx.verify(ngm_onnx.transform(path).model, zoo.checkpoint("llama"), ["cpu"]).passed


@pytest.mark.parametrize("form", FIXED)
def test_fixed_shapes(tmp_path, form):
    source, options = zoo.model("llama", form), {"max_new_tokens": 99, "stop_ids": ()}
    path, usual = (
        speech.transformed(model, tmp_path, tmp_path / name, **NGM).model
        for name, model in (("fixed", source), ("usual", zoo.model("llama")))
    )
    assert all(
        value.shape.is_static() for value in (*ir.load(path).graph.inputs, *ir.load(path).graph.outputs)
    )
    found = ngm_onnx.verify(path, zoo.checkpoint("llama"), ["cpu"])
    assert found.failures == [] and all(row.error < FP32 for row in found.comparisons)
    answer = ngm_onnx.generate(path, IDS[:6], **options)
    assert answer.stop_reason == "context" and len(answer.token_ids) >= 10
    assert answer.token_ids == ngm_onnx.generate(usual, IDS[:6], **options).token_ids[: len(answer.token_ids)]
    with pytest.raises(NgmError, match="takes at most"):
        ngm_onnx.generate(path, IDS * 2)


def test_a_scattered_cache_with_padding_on_the_left(tmp_path):
    graph = onnxruntime.InferenceSession(transformed(zoo.model("llama", "scattered-4"), tmp_path))
    cache = {value.name: np.zeros(value.shape, "f") for value in graph.get_inputs() if "past" in value.name}
    ids, mask, parts = np.array([[9] * 5 + IDS[:11]]), 1 * (np.arange(static.LENGTH)[None] >= 5), []
    for at in np.arange(16).reshape(-1, 4):
        feeds = {
            "input_ids": ids[:, at],
            "attention_mask": mask,
            "cache_position": at,
            "position_ids": at[None] - 5,
        }
        logits, *presents = graph.run(None, feeds | cache)
        cache, parts = dict(zip(cache, presents, strict=True)), [*parts, logits[0]]
    assert_parity(np.concatenate(parts)[5:], expected("llama", IDS[:11]))


def test_weights_in_constant_nodes(tmp_path):
    def to_constants(model):
        for value in list(model.graph.initializers.values()):
            model.graph.append(node := ir.node("Constant", [], {"value": value.const_value}))
            value.replace_all_uses_with(node.outputs[0])
        model.graph.initializers.clear()
        for node in model.graph:
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = value.type = None

    assert_parity_however_fed(
        transformed(edited(tmp_path, to_constants), tmp_path), IDS, expected("llama", IDS)
    )


def test_an_adapters_matrices_as_inputs(tmp_path):
    def adapt(model):
        model.graph.inputs.extend(
            ir.val(name, ir.DataType.FLOAT, shape)
            for name, shape in (("down", [64, "rank"]), ("up", ["rank", 64]))
        )
        product = output_of(model, "layers.1/self_attn/q_proj/MatMul")
        low = ir.node("MatMul", [product.producer().inputs[0], model.graph.inputs[-2]])
        model.graph.extend([low, change := ir.node("MatMul", [low.outputs[0], model.graph.inputs[-1]])])
        insert_after(product, ("Add", change.outputs))

    path = transformed(edited(tmp_path, adapt), tmp_path)
    found = ngm_onnx.verify(path, zoo.checkpoint("llama"), ["cpu"])
    assert found.failures == [] and len(found.comparisons) == 4
    with pytest.raises(NgmError, match="only its own app"):
        ngm_onnx.generate(path, "Hi")


def test_a_float_mask_under_another_name_is_still_refused(tmp_path):
    def add_bias(model):
        model.graph.inputs.append(bias := ir.val("bias", ir.DataType.FLOAT, ["batch", 1, "new", "all"]))
        insert_after(output_of(model, "layers.0/self_attn/Softmax").producer().inputs[0], ("Add", [bias]))

    with pytest.raises(NgmError, match="'bias' may be a cache or a mask"):
        transformed(edited(tmp_path, add_bias), tmp_path)


@pytest.mark.parametrize("form", ["optimum", "optimum-nocache"])
def test_a_model_that_scatters_its_logits_and_reads_its_table_twice_has_no_memory(tmp_path, form):
    def ban_the_input(model):
        graph, logits = model.graph, model.graph.outputs[0]
        table = output_of(model, "embed_tokens/Gather").producer().inputs[0]
        row = ir.node("Gather", [table, constant(graph, "row", np.array(3))])
        ids = ir.node("Unsqueeze", [graph.inputs[0], constant(graph, "axis", np.array([2]))])
        own = ir.node("GatherElements", [logits, ids.outputs[0]], {"axis": 2})
        logits.name, new = "before", ir.val("logits", logits.dtype, logits.shape)
        scatter = ir.node("ScatterElements", [logits, *ids.outputs, *own.outputs], {"axis": 2}, outputs=[new])
        graph.extend([row, ids, own, scatter])
        graph.outputs[0] = new

    path = transformed(edited(tmp_path, ban_the_input, form), tmp_path)
    assert_parity_however_fed(path, IDS, expected("llama", IDS))


def test_where_ngm_has_no_place_the_corpus_goes_in(tmp_path, capsys):
    done = speech.transformed(zoo.model("opt-projected"), tmp_path)
    assert done.memory.ngm is None and done.memory.corpus and "narrower" in done.why_no_ngm
    assert ngm_onnx.verify(done.model, zoo.checkpoint("opt-projected"), ["cpu"]).passed


def test_a_refusal_names_the_true_cause(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 3
    onnxruntime.InferenceSession(zoo.model("llama"), options)
    old = edited(tmp_path, lambda model: model.opset_imports.update({"": 11}))
    for source, reason in [
        (tmp_path / "model.ort", "is in ORT format"),
        (tmp_path, "is in ORT format"),
        (old, "has opset 11"),
        (zoo.model("llama", "genai-dml-fp32"), "nothing makes the value 'present"),  # the builder's fault
    ]:
        with pytest.raises(NgmError, match=reason):
            ngm_onnx.transform(source, tmp_path.with_name("never"))
