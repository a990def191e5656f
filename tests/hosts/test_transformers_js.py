"""transformers.js under Node, unchanged."""

import pytest

from tests.parity import FP16, FP32, ROWS, transformed, without_rounded_activations


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("model.onnx", "fp32", FP32), ("model_fp16.onnx", "fp16", FP16)],
)
def test_a_folder_in_its_conventions(zoo, tmp_path, generate, check, name, dtype, tolerance):
    path = transformed(zoo.model("llama", "transformers-js").with_name(name), tmp_path)
    assert list(path.parent.glob("*.onnx")) == [path]  # the others would not fit the new config
    check("llama", generate(path.parents[1], ROWS, dtype=dtype), tolerance)


def test_q4(zoo, tmp_path, generate, check):
    source = zoo.model("llama", "transformers-js").with_name("model_q4.onnx")
    path, model = without_rounded_activations("llama", source, tmp_path)
    check(model, generate(path.parents[1], ROWS[:1], dtype="q4"))


@pytest.mark.parametrize(
    ("arch", "form"), [("qwen3", "optimum"), ("gpt2", "optimum"), ("gpt2", "optimum-merged")]
)
def test_an_optimum_export(zoo, tmp_path, generate, check, arch, form):
    path = transformed(zoo.model(arch, form), tmp_path)
    check(arch, generate(path.parent, ROWS, dtype="fp32", subfolder="", model_file_name=path.stem))


def test_all_precisions_in_one_folder(zoo, tmp_path, generate, check):
    folder = transformed(zoo.model("llama", "transformers-js").parents[1], tmp_path).parents[1]
    for dtype, tolerance in (("fp32", FP32), ("fp16", FP16)):
        check("llama", generate(folder, ROWS, dtype=dtype), tolerance)
