"""What earlier releases stored opens, and means what it meant.

`format1/` was written by commit 460aff9, and must never be made again: a two-layer Llama with random
weights and both memories, in two forms; its index and recipe; and the logits that it gave then.
`format2/` is that Llama as commit 1553e7d transformed it, with the default scorer, and its logits then.
"""

import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from scipy.special import log_softmax

import ngm_onnx
from ngm_onnx import CorpusWeights, NgmSettings, Recipe
from ngm_onnx.decoder.hooks import remove_memory
from tests.driver import Driver
from tests.parity import assert_parity

STORED = Path(__file__).with_name("format1")
THEN = np.load(STORED / "logits.npz")
IDS, WANTED = THEN["ids"], log_softmax([THEN["with_memory"], THEN["base"]], axis=-1)


@pytest.fixture(params=["optimum", "genai"])
def model(request, tmp_path):
    folder = shutil.copytree(STORED / request.param, tmp_path / "model")
    shutil.copy(STORED / "index/tokenizer.json", folder)
    return folder


def test_the_recipe():
    weights = CorpusWeights(-2.5, 1.5, 0.4, 0.8, 0.6, -1.2, 2.0)
    assert Recipe.read(STORED / "recipe.toml") == Recipe(NgmSettings((0, 1), (2, 4), 3.0, "signed"), weights)


def test_the_index():
    index = ngm_onnx.Index(STORED / "index")
    found = index.next(" sat on the")
    assert (index.num_tokens, index.count(" the cat"), found.length, found.tokens.tolist()) == (
        55,
        2,
        6,
        [270, 272],
    )
    assert [(hit.name, hit.position) for hit in index.search(" the cat").hits] == [
        ("a.txt", 14),
        ("b.txt", 9),
    ]


def test_a_model_runs_as_it_did(model):
    runner = ngm_onnx.Runner(model)
    decoding = runner.start(len(IDS))
    steps = [decoding.step(IDS[None, :9], keep=1), *(decoding.step(np.array([[id_]])) for id_ in IDS[9:])]
    assert runner.selects_positions
    assert_parity(log_softmax(np.concatenate(steps, axis=1)[0], axis=-1), WANTED[:, 8:])


def test_a_model_is_inspected_verified_and_evaluated(model, tmp_path):
    assert ngm_onnx.inspect(model).memory.corpus["tokens"] == 55
    assert ngm_onnx.verify(model, runtimes=["cpu"]).failures == []
    (text := tmp_path / "text.txt").write_text("and the cat sat on the dog ate the mat")
    found = ngm_onnx.evaluate(model, text)
    wanted = np.exp(-WANTED[:, np.arange(len(IDS) - 1), IDS[1:]].mean(1))
    np.testing.assert_allclose([found.perplexity, found.base_perplexity], wanted, rtol=1e-4)


def test_the_recipe_and_the_index_still_make_that_model(model, tmp_path):
    remove_memory(base := ir.load(model / "model.onnx"))
    ir.save(base, model / "model.onnx")
    for config in model.glob("*config.json"):
        config.write_text(config.read_text().replace('"num_hidden_layers": 3', '"num_hidden_layers": 2'))
    done = ngm_onnx.transform(model, tmp_path / "out", corpus=STORED / "index", recipe=STORED / "recipe.toml")
    assert_parity(log_softmax(Driver(done.model).logits([IDS])[0], axis=-1), WANTED)


@pytest.mark.parametrize("version", [1, 2])
def test_terms_go_into_an_old_model_and_leave_its_memories_as_they_were(tmp_path, version):
    stored = STORED.with_name(f"format{version}")
    shutil.copy(
        STORED / "index/tokenizer.json", model := shutil.copytree(stored / "optimum", tmp_path / "model")
    )
    then = log_softmax(np.load(stored / "logits.npz")["with_memory"], axis=-1), WANTED[1]
    assert ngm_onnx.verify(model, runtimes=["cpu"]).failures == []
    (tmp_path / "terms.txt").write_text("zebra")
    done = ngm_onnx.transform(model, tmp_path / "out", terms=tmp_path / "terms.txt")
    remade = ir.load(done.model)
    for name in ("starts", "boosts"):
        table = remade.graph.initializers[f"ngm_onnx/terms/{name}"]
        table.const_value = ir.tensor(0 * table.const_value.numpy(), name=table.name)
    ir.save(remade, done.model)
    for graph in (model / "model.onnx", done.model):
        assert_parity(log_softmax(Driver(graph).logits([IDS])[0], axis=-1), then)
