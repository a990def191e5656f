"""Every form of decoder file, from the real exporters, against the PyTorch reference."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import ngm_onnx
from ngm_onnx.decoder import flow
from ngm_onnx.measure import reference
from tests.driver import Driver
from tests.parity import (
    FP16,
    FP32,
    IDS,
    NGM,
    assert_parity,
    assert_parity_however_fed,
    expected,
    transformed,
)
from tests.zoo import quantised


@pytest.mark.parametrize(
    ("arch", "form", "tolerance"),
    [
        *[(arch, "optimum-o2", FP32) for arch in ("llama", "gpt2", "gpt-neox", "bloom")],
        *[
            (arch, f"optimum-{form}", FP32)
            for arch in ("llama", "gpt2")
            for form in ("o3", "merged", "opset14")
        ],
        *[(arch, "optimum-fp16", FP16) for arch in ("llama", "qwen3")],
        ("opt", "optimum-merged", FP32),  # its mask claims the length of the ids, which misleads the runtime
        ("llama", "dynamo", FP32),
        ("llama", "dynamo-functions", FP32),
        ("llama", "genai-fp16", FP16),
        ("gemma2", "genai-fp16-unwindowed", FP16),  # an fp32 residual in an fp16 model
        ("llama", "transformers-js", FP32),
    ],
)
def test_parity(zoo, tmp_path, arch, form, tolerance):
    path = transformed(zoo.model(arch, form), tmp_path)
    assert_parity_however_fed(path, IDS, expected(arch, IDS), tolerance)


def test_the_forms_hold_what_makes_them_hard(zoo):
    """Were an exporter to stop fusing, the tests above would pass and show nothing."""
    for form, operator in [
        ("optimum-o2", "SkipSimplifiedLayerNormalization"),
        ("optimum-merged", "If"),
        ("optimum-int8", "DequantizeLinear"),
        ("dynamo-functions", "lookup"),
        ("genai-int4", "GatherBlockQuantized"),
    ]:
        assert operator in {node.op_type for node in ir.load(zoo.model("llama", form)).graph}


def test_fp32_cache_with_clipped_fp16_residuals(zoo, tmp_path):
    source = zoo.model("llama", "transformers-js").with_name("model_fp16.onnx")
    assert_parity_however_fed(transformed(source, tmp_path), IDS, expected("llama", IDS), FP16)


@pytest.mark.parametrize(
    ("arch", "form"), [("llama", "genai-int4"), ("qwen2", "genai-int4"), ("llama", "optimum-int8")]
)
def test_quantised_files_match_their_dequantised_weights(zoo, tmp_path, arch, form):
    source = zoo.model(arch, form)
    wanted = expected(quantised.dequantise(reference.load(zoo.checkpoint(arch)), source), IDS)
    path = transformed(source, tmp_path)
    # As written, the file also rounds its activations to 8 bits, which PyTorch does not.
    error = Driver(path).logits([IDS], chunks=[1] * len(IDS))[0] - wanted[0]
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(wanted[0] - wanted[1])
    quantised.stop_rounding_activations(path)
    assert_parity_however_fed(path, IDS, wanted)


def test_an_int8_file_that_the_runtime_saved_after_optimising_it(zoo, tmp_path):
    source = zoo.copy("llama", "optimum-int8", tmp_path / "model")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(source)
    onnxruntime.InferenceSession(zoo.model("llama", "optimum-int8"), options)
    wanted, base = expected("llama", IDS)
    error = Driver(transformed(source, tmp_path)).logits([IDS], chunks=[1] * len(IDS))[0] - wanted
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(wanted - base)  # its fused products still round


def test_logits_of_the_last_position_only(zoo, tmp_path):
    graph = Driver(transformed(zoo.model("llama", "genai-last-logits"), tmp_path))
    logits = graph.logits([IDS], chunks=[6, 1, 12, 1])[0]
    assert_parity(logits, expected("llama", IDS)[:, [5, 6, 18, 19]])


@pytest.mark.parametrize("arch", ["llama", "qwen3-vl", "llama-narrow-cache"])
def test_inputs_embeds_need_not_be_rows_of_any_table(zoo, tmp_path, arch):
    embeddings = 0.3 * np.random.default_rng(0).standard_normal((20, 64), np.float32)
    embeddings[4:8] = 0  # the cosine of a zero vector is 0
    path = transformed(zoo.model(arch, "genai-embeds"), tmp_path)
    assert_parity_however_fed(path, embeddings, expected(arch, embeddings))


def test_an_old_file_keeps_its_versions(zoo, tmp_path):
    source = zoo.copy("llama", "optimum-opset14", tmp_path / "old")
    model = onnx.load(source)
    model.ir_version = 8
    onnx.save(model, source)
    model = onnx.load(transformed(source, tmp_path))
    assert model.ir_version == 8
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 14)]
    assert not {"If", "Loop"} & {node.op_type for node in model.graph.node}
    onnx.checker.check_model(model, full_check=True)


def test_fp16_norms_and_dot_products_do_not_overflow(zoo, tmp_path):
    model = reference.load(zoo.checkpoint("llama-loud")).double()
    assert reference.run(model, IDS, **NGM, hidden_states=True).hidden_states[0].abs().max() > 800
    wanted = expected(model, IDS)
    path = transformed(zoo.model("llama-loud", "optimum-fp16"), tmp_path)
    assert_parity_however_fed(path, IDS, wanted, FP16 / 4)
    # On a CPU, ONNX Runtime computes most fp16 nodes in fp32, which hides an overflow. NumPy does not.
    graph = Driver(path)
    feeds = graph.feeds([IDS], [[1] * len(IDS)], graph.empty_cache(1))
    (logits,) = ReferenceEvaluator(onnx.load(path)).run(["logits"], feeds)
    assert_parity(logits[0], wanted, FP16 / 4)


def test_an_fp16_stream_is_widened_before_any_square_or_product(zoo, tmp_path):
    """Optimum's fp16 export keeps its stream in fp32; GenAI's does not."""
    path = transformed(zoo.model("llama-loud", "genai-fp16"), tmp_path)
    assert ngm_onnx.inspect(path).stream_dtype == "float16"
    assert_parity_however_fed(
        path, IDS, expected(reference.load(zoo.checkpoint("llama-loud")).double(), IDS), FP16 / 4
    )
    ours = [node for node in ir.load(path).graph if node.name.startswith("ngm_onnx/")]
    sums = [node for node in ours if node.op_type in ("MatMul", "ReduceL2")]
    assert {flow.dtype_of(value) for node in sums for value in node.inputs[:1]} == {ir.DataType.FLOAT}
