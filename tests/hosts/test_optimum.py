"""`ORTModelForCausalLM.from_pretrained(output)`, unchanged."""

import pytest

from tests.hosts import apps
from tests.parity import FP16, FP32, ROWS, transformed, without_rounded_activations


@pytest.mark.parametrize("io_binding", [False, True])
@pytest.mark.parametrize(
    ("rows", "beams"), [(ROWS[:1], 1), (ROWS, 1), (ROWS, 3)], ids=["greedy", "padded", "beams"]
)
@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_generate(zoo, tmp_path, app, check, arch, rows, beams, io_binding):
    folder = transformed(zoo.model(arch), tmp_path).parent
    seen = app(apps.optimum_generate, folder, rows, io_binding=io_binding, beams=beams)
    assert len(seen) == 6 * beams * len(rows)
    check(arch, seen, normalised=beams > 1)


@pytest.mark.parametrize("form", ["nocache", "o2", "o3", "fp16", "opset14", "merged"])
def test_forms(zoo, tmp_path, app, check, form):
    folder = transformed(zoo.model("llama", f"optimum-{form}"), tmp_path).parent
    seen = app(apps.optimum_generate, folder, ROWS, use_cache=form != "nocache")
    check("llama", seen, FP16 if form == "fp16" else FP32)


def test_int8(zoo, tmp_path, app, check):
    path, model = without_rounded_activations("llama", zoo.model("llama", "optimum-int8"), tmp_path)
    check(model, app(apps.optimum_generate, path.parent, ROWS))
