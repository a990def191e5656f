from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import ngm_onnx
from ngm_onnx import NgmError, NgmSettings, Recipe, Runner
from ngm_onnx.cli import main
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.measure.probe import Probe
from ngm_onnx.measure.scoring import Scorer
from ngm_onnx.measure.tune.corpus import hold_out
from ngm_onnx.measure.tune.search import best_sum
from ngm_onnx.measure.windows import halves, sample_windows
from ngm_onnx.pipeline.keys import keys_of
from tests import parity
from tests.measure import texts


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return texts.with_word_tokens(tmp_path_factory.mktemp("words") / "model", "qwen2")


@pytest.mark.parametrize("form", ["optimum", "optimum-merged", "optimum-nocache", "genai-fp32"])
def test_one_session_gives_each_recipe_and_the_base(zoo, form, tmp_path):
    already = parity.transformed(zoo.model("llama", form), tmp_path, layers=[1])
    probe, (with_ngm, base) = (
        Probe(already, NgmSettings(ngrams=(1, 2, 3))),
        parity.expected("llama", parity.IDS),
    )
    for settings, expected in ((NgmSettings(**parity.NGM), (with_ngm, base)), (None, (base, with_ngm))):
        probe.use(settings)
        parity.assert_parity(next(probe.scorer.logits(np.array(parity.IDS))), expected)


def test_places_that_help_together_are_chosen_whatever_their_sign():
    slopes = np.random.default_rng(0).normal([[-0.3], [0], [-0.3], [0.2]], 1, (4, 5000))
    assert best_sum(dict(enumerate(slopes))) == [0, 2]


@pytest.mark.parametrize(("layer", "size", "scale"), [(0, 3, 3), (2, 2, -5)])
def test_a_planted_gain_is_found(model, tmp_path, layer, size, scale):
    planted = parity.transformed(model, tmp_path, layers=[layer], ngrams=[size], scale=scale)
    text = texts.write(tmp_path / "text.jsonl", texts.sampled(planted, documents=96))
    done = ngm_onnx.tune(model, text, tmp_path / "recipe.toml", budget=50_000)
    assert done.verdict == "better"
    assert layer in done.recipe.ngm.layers
    tuned = ngm_onnx.transform(model, tmp_path / "tuned", recipe=tmp_path / "recipe.toml").folder
    found, possible = (ngm_onnx.evaluate(path, text).difference.mean for path in (tuned, planted))
    assert found < 0.6 * possible < 0


def test_on_noise_it_says_so_and_writes_a_recipe_that_changes_nothing(model, tmp_path, capsys):
    text, recipe = texts.write(tmp_path / "text.jsonl", texts.sampled(model)), tmp_path / "recipe.toml"
    assert main(["tune", str(model), "--text", str(text), "-o", str(recipe), "--budget", "20000"]) == 0
    assert "Nothing beats the base" in capsys.readouterr().out
    tuned = ngm_onnx.transform(model, tmp_path / "tuned", recipe=recipe).folder
    with_recipe, base = (Scorer(Runner(path)).score(np.array(parity.IDS)).losses for path in (tuned, model))
    np.testing.assert_allclose(with_recipe, base, atol=1e-5)


def test_one_short_document_is_split_and_an_old_recipe_replaced(model, tmp_path):
    text, recipe = texts.write(tmp_path / "text.jsonl", texts.sampled(model, 1)), tmp_path / "recipe.toml"
    recipe.write_text(Recipe().to_toml())
    done = ngm_onnx.tune(model, text, recipe, force=True)
    assert (done.search_tokens, done.held_out_tokens) == (50, 50)
    assert Recipe.read(recipe) == done.recipe != Recipe()


def phrases(seed, documents):
    """Documents that put the same 30 phrases in ever new orders."""
    stock = np.random.default_rng(0).integers(3, 512, (30, 5))
    return stock[np.random.default_rng(seed).integers(0, 30, (documents, 12))].reshape(documents, -1)


@pytest.fixture(scope="module")
def index(model):
    corpus = texts.write(model.parent.parent / "corpus.jsonl", phrases(1, 20))
    return ngm_onnx.build_index(corpus, model, corpus.with_suffix(".index")).path


@pytest.mark.parametrize("ngm", [False, True])
def test_the_gain_of_fitted_weights_is_that_of_the_transformed_model(model, index, tmp_path, ngm):
    text = texts.write(tmp_path / "text.jsonl", phrases(2, 16))
    done = ngm_onnx.tune(model, text, tmp_path / "recipe.toml", corpus=index, ngm=ngm, budget=10_000)
    assert (done.verdict, done.corpus.verdict, done.corpus_tokens) == ("better", "better", 0)
    _, held_out = halves(sample_windows(model, text, None, window=256, max_tokens=0).windows, 0)
    tuned, default = (
        ngm_onnx.evaluate(
            ngm_onnx.transform(model, tmp_path / name, corpus=index, recipe=recipe).folder,
            texts.write(tmp_path / "held-out.jsonl", held_out),
        ).perplexity
        for name, recipe in (("tuned", tmp_path / "recipe.toml"), ("default", Recipe(None)))
    )
    assert tuned == pytest.approx(done.corpus.perplexity, 1e-3)
    assert tuned < 0.9 * default


def test_text_that_is_in_the_corpus_gives_no_recipe_and_no_verdict(model, index, tmp_path, capsys):
    text, recipe = texts.write(tmp_path / "text.jsonl", phrases(1, 20)), tmp_path / "recipe.toml"
    with_corpus = ngm_onnx.transform(model, tmp_path / "out", corpus=index).folder
    for words in (
        ["tune", model, "--corpus", index, "-o", recipe],
        ["eval", with_corpus],
        ["eval", model, "--base", with_corpus],
    ):
        assert main([*map(str, words), "--text", str(text)]) == 1
        assert "100% of the text is in the corpus" in capsys.readouterr().err
    assert not recipe.exists()


def test_the_part_of_a_text_that_is_in_the_corpus_changes_nothing(model, index, tmp_path):
    new = texts.write(tmp_path / "new.jsonl", phrases(2, 8))
    mixed = texts.write(tmp_path / "mixed.jsonl", [*phrases(1, 20), *phrases(2, 8)])
    with_corpus = ngm_onnx.transform(model, tmp_path / "out", corpus=index).folder
    for measure in (
        partial(ngm_onnx.evaluate, with_corpus),
        partial(ngm_onnx.tune, model, corpus=index, ngm=False),
    ):
        assert measure(mixed) == replace(measure(new), corpus_tokens=20 * 60)


def test_a_corpus_that_does_not_help_gets_no_share(model, index, tmp_path):
    text = texts.write(tmp_path / "text.jsonl", texts.sampled(model))
    done = ngm_onnx.tune(model, text, corpus=index, ngm=False)
    tuned = ngm_onnx.transform(model, tmp_path / "tuned", corpus=index, recipe=done.recipe).folder
    found = ngm_onnx.evaluate(tuned, texts.write(text, phrases(1, 2)))
    assert done.verdict == "no effect"
    assert found.perplexity == pytest.approx(found.base_perplexity)


def test_refusals(model, index, zoo, tmp_path):
    text = texts.write(tmp_path / "text.jsonl", [range(20)])
    with pytest.raises(NgmError, match="to hold half out"):
        ngm_onnx.tune(model, text)
    with pytest.raises(NgmError, match="holds the source"):
        ngm_onnx.tune(model, text, text, force=True)
    with pytest.raises(NgmError, match="tokenizer"):
        ngm_onnx.tune(zoo.model("llama"), text, corpus=index)
    with pytest.raises(NgmError, match="nothing to tune"):
        ngm_onnx.tune(model, text, ngm=False)


@pytest.mark.parametrize("neighbours", [False, True])
def test_with_no_text_it_holds_out_a_part_of_the_corpus(model, tmp_path, neighbours):
    corpus, recipe = texts.write(tmp_path / "corpus.jsonl", phrases(1, 100)), tmp_path / "recipe.toml"
    words = ["tune", model, "--corpus", corpus, "--no-ngm", "-o", recipe] + ["--neighbours"] * neighbours
    assert main([*map(str, words)]) == 0
    assert Recipe.read(recipe).corpus.uses_neighbours == neighbours
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corpus.jsonl", "recipe.toml"]
    new = texts.write(tmp_path / "new.jsonl", phrases(2, 16))
    tuned, default = (
        ngm_onnx.evaluate(
            ngm_onnx.transform(model, tmp_path / name, corpus=corpus, **options).folder, new
        ).perplexity
        for name, options in (
            ("tuned", {"recipe": recipe}),
            ("default", {"ngm": False, "neighbours": neighbours}),
        )
    )
    assert tuned < 0.9 * default


def test_what_is_held_out_is_in_neither_the_rest_nor_its_keys(model, index, tmp_path):
    whole = ngm_onnx.Index(index)
    keys = keys_of(ModelFiles.find(model), whole, tmp_path)
    with ExitStack() as temporary:
        held, rest, kept = hold_out(whole, keys, 200, 0, temporary)
        assert 100 < sum(map(len, held)) == whole.num_tokens - rest.num_tokens <= 200
        assert not any(rest.count(ids) for ids in held if len(ids) > 40)
        before = {
            (key.tobytes(), token)
            for key, token in zip(keys.keys, whole.tokens()[keys.positions], strict=True)
        }
        assert {
            (key.tobytes(), token)
            for key, token in zip(kept.keys, rest.tokens()[kept.positions], strict=True)
        } < before
