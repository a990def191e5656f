import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import ngm_onnx
from ngm_onnx import NgmError, Runner
from ngm_onnx.cli import main
from ngm_onnx.measure import scoring
from ngm_onnx.measure.statistics import Difference
from ngm_onnx.measure.windows import halves, sample_windows
from tests import parity
from tests.driver import Driver
from tests.measure import texts


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return texts.with_word_tokens(tmp_path_factory.mktemp("words") / "model")


@pytest.fixture(scope="module")
def text(model):
    return texts.write(model.parent.parent / "own.jsonl", texts.sampled(model, documents=12))


def transformers_perplexity(arch, windows):
    with torch.no_grad():
        losses = [
            parity.pytorch(arch)(ids[None], labels=ids[None]).loss for ids in map(torch.tensor, windows)
        ]
    return np.exp(np.average(losses, weights=[len(ids) - 1 for ids in windows]))


@pytest.mark.parametrize(
    ("arch", "form"),
    [
        ("llama", "optimum"),
        ("gpt2", "optimum-nocache"),
        ("llama", "genai-last-logits"),
        ("lfm2", "genai-fp32"),
    ],
)
def test_perplexity_agrees_with_transformers(arch, form, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_LOGITS", 512 * 7)  # several steps a window
    long, short = np.random.default_rng(0).integers(0, 512, 70).tolist(), parity.IDS
    path = texts.write(tmp_path / "text.jsonl", [long, [], [5], short])
    found = ngm_onnx.evaluate(texts.with_word_tokens(tmp_path / "model", arch, form), path, window=40)
    assert found.perplexity == pytest.approx(
        transformers_perplexity(arch, [long[:40], long[39:], short]), 1e-4
    )
    assert (found.tokens, found.base_perplexity, found.verdict) == (69 + 19, None, None)


def test_each_window_starts_with_the_tokenizers_start_token(tmp_path):
    model = texts.with_word_tokens(tmp_path / "model", start_token=True)
    sample = sample_windows(
        model, texts.write(tmp_path / "t.jsonl", [range(5, 10)]), None, window=4, max_tokens=0
    )
    assert [ids.tolist() for ids in sample.windows] == [[1, 5, 6, 7], [1, 8, 9]]


def test_a_long_text_is_sampled_all_over_and_halved_without_overlap(model, tmp_path):
    path = texts.write(tmp_path / "t.jsonl", [range(512)])
    sample = sample_windows(model, path, None, window=9, max_tokens=203)
    first, second = (np.concatenate([ids[1:] for ids in half]) for half in halves(sample.windows, 0))
    assert (sample.text_tokens, len(first) + len(second), len({*first, *second})) == (511, 203, 203)
    assert abs(len(first) - len(second)) <= 16
    assert min(np.histogram([*first, *second], 4, (0, 512))[0]) >= 16


def test_a_step_holds_a_bounded_number_of_logits(zoo):
    scorer = scoring.Scorer(Runner(zoo.model("llama-big-vocabulary")))
    shapes = [logits.shape for logits in scorer.logits(np.arange(1000))]
    assert sum(rows for rows, _ in shapes) == 1000
    assert max(map(np.prod, shapes)) <= scoring.MAX_LOGITS


def test_logits_count_only_up_to_a_constant():
    shifted = np.log(np.array([[0.25, 0.75], [0.9, 0.1]], np.float32)) + np.float32([[200], [-200]])
    losses, best = scoring.score_logits(shifted, np.array([0, 0]))
    np.testing.assert_allclose(np.exp(-losses), [0.25, 0.9], rtol=1e-4)
    assert best.tolist() == [1, 0]
    with pytest.raises(NgmError, match="not finite"):
        scoring.score_logits(shifted * np.nan, np.array([0, 0]))


def test_a_model_against_itself_has_no_effect(model, text):
    found = ngm_onnx.evaluate(model, text, base=model)
    assert (found.verdict, found.top1_changed, found.difference.high) == ("no effect", 0, 0)


def test_a_wrecked_model_is_worse_than_its_recovered_base(model, text, tmp_path, capsys):
    wrecked = parity.transformed(model, tmp_path, scale=50)
    assert main(["eval", str(wrecked), "--text", str(text), "--json"]) == 0
    found, reverse = json.loads(capsys.readouterr().out), ngm_onnx.evaluate(model, text, base=wrecked)
    assert (found["verdict"], reverse.verdict) == ("worse", "better")
    assert found["base_perplexity"] == pytest.approx(reverse.perplexity)
    assert found["top1_changed"] > 0.2


def test_a_wide_interval_asks_for_more_text(model, text, monkeypatch, capsys):
    for margin, too_little in ((0.01, False), (5, True)):
        interval = Difference(0, -margin, margin)
        monkeypatch.setattr("ngm_onnx.measure.eval.perplexity.over_tokens", lambda _, it=interval: it)
        assert (
            main(["eval", str(model), "--base", str(model), "--text", str(text), "--max-tokens", "150"]) == 0
        )
        assert ("too little text to tell" in capsys.readouterr().out) == too_little


def test_the_command_says_that_it_sampled_and_needs_no_torch(model, text):
    code = "import sys; from ngm_onnx.cli import main; main(); assert 'torch' not in sys.modules"
    arguments = ["eval", model, "--base", model, "--text", text, "--max-tokens", "150"]
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    )
    assert "150, sampled from 1,200" in done.stdout
    assert "no effect" in done.stdout


def test_refusals(model, text, zoo, tmp_path):
    with pytest.raises(NgmError, match="different vocabularies"):
        ngm_onnx.evaluate(model, text, base=zoo.model("llama"))
    with pytest.raises(NgmError, match="empty or too short"):
        ngm_onnx.evaluate(model, texts.write(tmp_path / "empty.jsonl", [[], [4]]))
    with pytest.raises(NgmError, match="inputs_embeds"):
        ngm_onnx.evaluate(zoo.model("llama", "genai-embeds"), text)
    with pytest.raises(SystemExit, match="2"):
        main(["eval", str(model), "--text", str(text), "--limit", "3"])


def test_top1_and_whole_lines(zoo, tmp_path):
    """The corpus is trusted blindly, and holds three of the text's five lines, each under the one before."""
    (tmp_path / "corpus.txt").write_text("start\nalpha one\n  beta two\ngamma three\ndelta four and more\n")
    text = "start\nalpha one\n  beta two\ngamma three\ndelta four\n\n  \nzeta five\nunfinished"
    (tmp_path / "text.txt").write_text(text)
    certain = ngm_onnx.Recipe(None, ngm_onnx.CorpusWeights(bias=20))
    model = ngm_onnx.transform(
        zoo.model("llama"), tmp_path / "out", corpus=tmp_path / "corpus.txt", recipe=certain
    )
    found = ngm_onnx.evaluate(model.folder, tmp_path / "text.txt", lines=True)
    assert (found.lines, found.exact_lines, found.base_exact_lines) == (5, 0.6, 0)
    ids = np.array(ngm_onnx.Generator(model.folder).chat.encode(text, raw=True))
    right = [
        Driver(path).logits([ids])[0, :-1].argmax(1) == ids[1:] for path in (model.model, zoo.model("llama"))
    ]
    assert [found.top1, found.base_top1] == np.mean(right, axis=1).tolist()
    assert found.top1_difference.low < found.top1 - found.base_top1 < found.top1_difference.high
