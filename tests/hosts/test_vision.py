"""A vision-language model in transformers.js, with an image. Its decoder is never given an id."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ngm_onnx
from ngm_onnx.measure import corpus_reference
from tests import zoo
from tests.parity import NGM, assert_parity, expected, log_softmax
from tests.speech import TEXT, transformed
from tests.zoo import vision
from tests.zoo.architectures import PAD
from tests.zoo.cache import node_modules


@pytest.mark.parametrize("embedding", ["fp32", "q4"])
def test_all_three_memories_with_an_image(tmp_path, embedding):
    (tmp_path / "node_modules").symlink_to(node_modules())
    script = shutil.copy(Path(__file__).with_name("vision.mjs"), tmp_path)
    done = transformed(zoo.model("llama", "llava").parents[1], tmp_path, **NGM)
    assert done.memory.history_layers == 2 and done.left_out == []
    text = ngm_onnx.Generator(zoo.model("llama")).chat.tokenize(TEXT[:30], False)
    pixels = np.random.default_rng(0).normal(0, 0.3, vision.PIXELS).round(3)
    ids = [*text[:5], *[vision.IMAGE] * vision.PATCHES, *text[5:]]
    dtype = {"embed_tokens": embedding, "vision_encoder": "fp32", "decoder_model_merged": "fp32"}
    request = {
        "folder": str(done.folder),
        "ids": ids,
        "pixels": pixels.ravel().tolist(),
        "shape": pixels.shape,
    }
    run = subprocess.run(
        ["node", script, json.dumps(request | {"dtype": dtype})], stdout=subprocess.PIPE, check=True
    )
    seen, table = json.loads(run.stdout), vision.table("llama")
    context = np.array(seen[-1][0])
    rows = (table if embedding == "fp32" else (table * 8).round() / 8)[context]
    rows[context == vision.IMAGE] = pixels.reshape(vision.PATCHES, -1)
    with_ngm, base = expected("llama", rows)
    wanted = corpus_reference.mix(done.model, np.where(context == vision.IMAGE, PAD, context), with_ngm)
    actual = log_softmax(np.array([logits for _, logits in seen]))
    assert_parity(actual, (wanted[-6:], log_softmax(base[-6:])), 2e-3)
    assert np.abs(wanted - log_softmax(with_ngm))[-6:].max() > 1


def test_verify_and_a_new_corpus(tmp_path):
    first = transformed(zoo.model("llama", "llava").parents[1], tmp_path)
    second = transformed(first.folder, tmp_path, tmp_path / "second")
    found = ngm_onnx.verify(second.folder, zoo.checkpoint("llama"), ["cpu"])
    assert second.memory == first.memory and found.failures == []
    assert all(row.effect > 100 * row.mix_error for row in found.comparisons)
