"""Recipes, and the examples in passes/."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import ngm_onnx
from ngm_onnx import CorpusWeights, NgmError, NgmSettings, Recipe
from ngm_onnx.measure import reference
from ngm_onnx.passes.corpus.scorer import default_weights
from ngm_onnx.passes.settings import Network
from tests.decoder.test_damage import damaged
from tests.parity import IDS, assert_parity_however_fed, expected

EXAMPLES = Path(__file__).parents[2] / "passes"
FULL = Recipe(NgmSettings((0, 3), (1, 4), -2.5, "signed"), CorpusWeights(bias=-1))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("default", {}),
        ("no-relu", {"gate": "signed"}),
        ("no-gate", {"gate": "none"}),
        ("bigrams-only", {"ngrams": [2]}),
        ("trigrams-only", {"ngrams": [3]}),
    ],
)
def test_the_shipped_recipes(name, settings):
    assert Recipe.read(EXAMPLES / f"{name}.toml") == Recipe(NgmSettings(**settings))


@pytest.mark.parametrize(
    "recipe",
    [Recipe(), FULL, Recipe(None, CorpusWeights()), Recipe(corpus=default_weights(Network.NEIGHBOURS))],
)
@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_recipe_reads_back_however_it_was_saved(tmp_path, recipe, saved):
    (tmp_path / "r.toml").write_text(
        "\n# réglage 设置\n\n" + recipe.to_toml(), **{"encoding": "utf-8"} | saved
    )
    assert Recipe.read(tmp_path / "r.toml") == recipe


def test_options_override_a_recipe(zoo, tmp_path):
    (tmp_path / "r.toml").write_text(Recipe(FULL.ngm).to_toml())
    done = ngm_onnx.transform(zoo.model("llama"), tmp_path / "out", recipe=tmp_path / "r.toml", scale=6)
    assert_parity_however_fed(
        done.model, IDS, expected("llama", IDS, layers=[0, 3], ngrams=[1, 4], gate="signed")
    )


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"[ngm]\nscael = 1", r"unknown key 'scael' in \[ngm\]"),
        (b"scale = 1", "unknown key 'scale' in the top level"),
        (b"[ngm]\n\nscale = ", "end of document"),
        (b"[ngm]\nscale 1\n", "line 2"),
        (b"[ngm]\nlayers = 1", "list of one or more whole numbers"),
        (b"[ngm]\nscale = '1'", "finite number"),
        (b"format = 3", "format 3"),
        (b"[scorer]\nbias = [1]", "lacks a key"),
        (b"[scorer]\nbias = [1]\noutput = [1]\nhidden = {p = [1, 2]}", "p must be a list"),
        ("[ngm]".encode("utf-16"), "save it as UTF-8"),
        (b"#" * 70_000, "at most 65,536 bytes"),
        (b"\n", "is empty"),
    ],
    ids=range(12),
)
def test_a_bad_recipe_is_named_with_the_place(tmp_path, content, reason):
    (tmp_path / "r.toml").write_bytes(content)
    with pytest.raises(NgmError, match=r"r\.toml.*" + reason):
        Recipe.read(tmp_path / "r.toml")


def test_damaged_recipes(tmp_path):
    rng, refusals = random.Random(0), 0
    for _ in range(500):
        (tmp_path / "r.toml").write_bytes(damaged(FULL.to_toml().encode(), rng))
        try:
            Recipe.read(tmp_path / "r.toml")
        except NgmError:
            refusals += 1
    assert refusals > 250


@pytest.mark.parametrize("form", ["optimum", "genai-fp32"])
def test_the_example_pass(zoo, tmp_path, form):
    echo = runpy.run_path(str(EXAMPLES / "echo.py"))["Echo"](layer=1, scale=2.0)
    done = ngm_onnx.transform(zoo.model("llama", form), tmp_path / "out", ngm=False, passes=[echo])
    assert done.memory.passes == ["Echo"]

    model, ids = reference.load(zoo.checkpoint("llama")), torch.tensor([IDS])
    with torch.no_grad():
        base = model(ids).logits[0]
        previous = torch.nn.functional.pad(model.get_input_embeddings()(ids), (0, 0, 1, -1))
        model.model.layers[1].register_forward_hook(lambda _, __, h: h + 2.0 * previous)
        assert_parity_however_fed(done.model, IDS, np.stack([model(ids).logits[0], base]))
