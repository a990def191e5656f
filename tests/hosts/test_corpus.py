"""A model with both memories, in each unchanged host."""

import numpy as np
import pytest

import ngm_onnx
from ngm_onnx.measure import corpus_reference
from tests.hosts import apps
from tests.parity import FP32, IDS, NGM, assert_parity, expected, log_softmax

ROWS = [IDS[2:9], IDS[9:10], IDS[10:14]]


@pytest.fixture
def with_corpus(zoo, tmp_path):
    def make(form):
        model = zoo.model("llama", form)
        index = ngm_onnx.build_index_from_ids([("a", IDS * 2), ("b", IDS[::-1])], model, tmp_path / "index")
        return ngm_onnx.transform(model, tmp_path / "out", corpus=index.path, **NGM)

    return make


def check(done, seen, tolerance=FP32):
    unmixed = [(np.array(context), expected("llama", list(context))[0]) for context, _ in seen]
    wanted = [(corpus_reference.mix(done.model, ids, logits)[-1], logits[-1]) for ids, logits in unmixed]
    assert_parity(
        log_softmax(np.array([logits for _, logits in seen])),
        log_softmax(np.stack(wanted, axis=1)),
        tolerance,
    )


def test_optimum(app, with_corpus):
    done = with_corpus("optimum")
    check(done, app(apps.optimum_generate, done.folder, ROWS))


@pytest.mark.parametrize("shared", [True, False])
def test_genai(app, with_corpus, shared):
    done = with_corpus("genai-fp32")
    script = [("append", ROWS[0]), ("generate", 4), ("rewind", 3), ("append", IDS[5:8]), ("generate", 4)]
    check(done, app(apps.genai_chat, done.folder, script, past_present_share_buffer=shared))
    check(done, app(apps.genai_batch, done.folder, ROWS, past_present_share_buffer=shared))


def test_transformers_js(generate, with_corpus):
    done = with_corpus("transformers-js")
    check(done, generate(done.folder, ROWS, dtype="fp32"))


def test_genai_sets_the_strength_through_an_adapter(app, zoo, tmp_path):
    model = zoo.model("llama", "genai-fp32")
    index = ngm_onnx.build_index_from_ids([("a", IDS * 2)], model, tmp_path / "index")
    done = ngm_onnx.transform(model, tmp_path / "out", corpus=index.path, adjustable=True, **NGM)
    off, half, whole = app(apps.genai_strengths, done.folder, ROWS[0], [0, 0.5, None], tmp_path)
    check(done, [(ROWS[0], whole)])
    np.testing.assert_allclose([off, half], [expected("llama", ROWS[0])[0, -1], (off + whole) / 2], atol=FP32)
