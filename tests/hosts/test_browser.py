"""transformers.js and onnxruntime-web in a real browser, unchanged, and the examples in docs/browser.md."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import ngm_onnx
from tests.hosts.browser import PageError, launch
from tests.hosts.test_corpus import check as check_with_corpus
from tests.parity import (
    FP32,
    IDS,
    NGM,
    assert_parity,
    example_text,
    expected,
    transformed,
    without_rounded_activations,
)
from tests.test_docs import BLOCK, ROOT
from tests.zoo.architectures import WIDTH
from tests.zoo.quantised import stop_rounding_activations

EXAMPLES = dict(BLOCK.findall((ROOT / "docs/browser.md").read_text(encoding="utf-8")))

# Optimum's graphs compute their rotary angles' sines and cosines, which WebGPU may round to 11 bits.
COARSE_SINES = 3e-3

PROMPT, STEPS = IDS[2:9], 4
CHUNKS = [IDS[:5], IDS[5:6], IDS[6:7], IDS[7:10], IDS[10:11]]  # a prefill, steps, a second prefill, a step


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        stop = pytest.fail if "CI" in os.environ else pytest.skip
        stop("no Chromium on PATH: install it, as with `apt-get install chromium`")
    with launch(chromium, tmp_path_factory.mktemp("site")) as browser:
        yield browser


@pytest.fixture
def served(browser):
    """A new folder that the browser can fetch from."""
    return Path(tempfile.mkdtemp(dir=browser.site))


def transformers_js(browser, graph, device, **options):
    folder = graph.parents[1] if graph.parent.name == "onnx" else graph.parent
    subfolder = "" if folder == graph.parent else "onnx"
    options = {"device": device, "dtype": "fp32", "subfolder": subfolder} | options
    visit = browser.visit(
        "/transformers.html", folder=browser.address(folder), prompt=PROMPT, steps=STEPS, options=options
    )
    assert len(visit.output) == STEPS
    assert_ran_on(device, visit, STEPS)
    return visit.output


def jsep(browser, graph, device):
    data = [{"path": file.name, "data": browser.address(file)} for file in graph.parent.glob("*data*")]
    visit = browser.visit(
        "/onnxruntime.html",
        graph=browser.address(graph),
        externalData=data,
        headSize=WIDTH // 4,
        chunks=CHUNKS,
    )
    assert visit.wasm == "ort-wasm-simd-threaded.jsep.wasm"  # a build whose only WebGPU backend is JSEP
    assert_ran_on(device, visit, len(CHUNKS))
    return visit.output


def assert_ran_on(device, visit, steps):
    products_a_step = 16  # at least four in each of the four layers
    if device == "webgpu":
        assert visit.dispatches >= steps * products_a_step
    else:
        assert visit.dispatches == 0


def check_base(model, seen, tolerance=FP32):
    """The untransformed model is right in this host, so that a later failure is ours."""
    with_and_without = np.stack([expected(model, context)[:, -1] for context, _ in seen], axis=1)
    assert_parity(np.array([logits for _, logits in seen]), with_and_without[::-1], tolerance)


@pytest.mark.parametrize(
    ("host", "device", "form", "tolerance"),
    [
        (transformers_js, "wasm", "transformers-js", FP32),
        (transformers_js, "wasm", "optimum", FP32),
        (transformers_js, "webgpu", "transformers-js", FP32),
        (transformers_js, "webgpu", "optimum", COARSE_SINES),
        (jsep, "webgpu", "genai-fp32", FP32),
        (jsep, "webgpu", "optimum", COARSE_SINES),
    ],
)
def test_base_then_ngm_then_both_memories(zoo, browser, served, check, host, device, form, tolerance):
    base = zoo.copy("llama", form, served / "base")
    check_base("llama", host(browser, base, device), tolerance)

    check("llama", host(browser, transformed(base, served), device), tolerance)

    index = ngm_onnx.build_index_from_ids([("a", IDS * 2), ("b", IDS[::-1])], base, served / "index")
    done = ngm_onnx.transform(base, served / "both", corpus=index.path, **NGM)
    check_with_corpus(done, host(browser, Path(done.model), device), tolerance)


def prepared(zoo, form, folder):
    """A builder's folder and its options, as the docs have them."""
    graph = zoo.copy("llama", form, folder / "base")
    shutil.copy(zoo.checkpoint("llama") / "config.json", graph.parent)
    return graph, json.loads(EXAMPLES["json"])


def test_a_builders_folder_once_prepared(zoo, browser, served, check):
    base, options = prepared(zoo, "genai-fp32", served)
    check_base("llama", transformers_js(browser, base, "wasm", **options))
    check("llama", transformers_js(browser, transformed(base, served), "wasm", **options))


def test_a_builders_int4_runs_on_webgpu_alone(zoo, browser, served, check):
    base, options = prepared(zoo, "genai-int4", served)
    graph, model = without_rounded_activations("llama", base, served)
    stop_rounding_activations(base)
    check_base(model, transformers_js(browser, base, "webgpu", **options))
    check(model, transformers_js(browser, graph, "webgpu", **options))
    with pytest.raises(PageError, match="Could not find an implementation for GatherBlockQuantized"):
        transformers_js(browser, base, "wasm", **options)


@pytest.mark.parametrize(
    ("omitted", "error"),
    [
        ("config.json", "not found locally at .*config.json"),
        ("externalData", "Failed to load external data file"),
        ("freeDimensionOverrides", "got 0 expected 16"),
    ],
)
def test_a_builders_folder_needs_each_preparation(zoo, browser, served, omitted, error):
    base, options = prepared(zoo, "genai-fp32", served)
    if omitted == "config.json":
        base.with_name(omitted).unlink()
    else:
        del options["session_options"][omitted]
    with pytest.raises(PageError, match=error):
        transformers_js(browser, base, "wasm", **options)


def test_the_page_in_the_docs(zoo, browser):
    ngm_onnx.transform(zoo.model("qwen2", "transformers-js"), browser.site / "model-ngm", **NGM)
    (browser.site / "index.html").write_text(EXAMPLES["html"], encoding="utf-8")
    visit = browser.visit("/index.html")
    assert_ran_on("webgpu", visit, steps=12)
    assert all(url.startswith((browser.origin, "blob:")) for url in visit.fetched)
    assert visit.output.startswith(example_text(zoo))
