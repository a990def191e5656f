"""Neighbours: their keys, their pages, and the graph against the reference."""

import numpy as np
import pytest
import torch

import ngm_onnx
from ngm_onnx.corpus import neighbours
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.measure import corpus_reference
from ngm_onnx.pipeline import keys
from tests.driver import Driver
from tests.parity import assert_parity, log_softmax, pytorch
from tests.passes.test_corpus import DOCUMENTS, IDS, RARE, index_of


@pytest.fixture
def index(tmp_path):
    return index_of(DOCUMENTS, tmp_path)


def states_and_logits(ids):
    with torch.no_grad():
        output = pytorch("llama")(torch.tensor([list(ids)]), output_hidden_states=True)
    return output.hidden_states[-1][0].numpy(), output.logits[0].numpy()


def test_each_token_has_the_key_of_the_state_before_it(zoo, index, tmp_path):
    found, tokens = keys.keys_of(ModelFiles.find(zoo.model("llama")), index, tmp_path), index.tokens()
    assert len(found.keys) == index.num_tokens - sum(len(ids) > 0 for ids in DOCUMENTS)
    start = sum(len(ids) + 1 for ids in DOCUMENTS[:40]) + 1
    rows = np.argsort(found.positions)[np.sort(found.positions).searchsorted(start + np.arange(1, len(RARE)))]
    assert tokens[found.positions[rows]].tolist() == RARE[1:].tolist()
    wanted = found.projection.keys(states_and_logits(RARE[:-1])[0])
    assert np.abs(found.keys[rows] - wanted.astype(int)).max() <= 1


def test_a_stopped_pass_goes_on_where_it_was(zoo, index, tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_PART_TOKENS", 1000)
    states, run = keys._states, []

    def counted(runner, lead, ids, advance):
        if run.append(len(ids)) or len(run) == 25:
            raise KeyboardInterrupt
        return states(runner, lead, ids, advance)

    monkeypatch.setattr(keys, "_states", counted)
    options = {"corpus": index.path, "neighbours": True}
    with pytest.raises(KeyboardInterrupt):
        ngm_onnx.transform(zoo.model("llama"), tmp_path / "resumed", **options)
    resumed = ngm_onnx.transform(zoo.model("llama"), tmp_path / "resumed", **options)
    assert sum(run) < index.num_tokens + 1500
    fresh = ngm_onnx.transform(
        zoo.model("llama"),
        tmp_path / "fresh",
        corpus=index_of(DOCUMENTS, tmp_path / "2").path,
        neighbours=True,
    )
    assert resumed.tables.read_bytes() == fresh.tables.read_bytes()
    before = len(run)
    ngm_onnx.transform(zoo.model("mistral"), tmp_path / "other", **options)
    assert sum(run[before:]) > index.num_tokens - 50, "another model's keys were used"


def test_the_pages_read_hold_most_of_the_nearest_keys():
    rng = np.random.default_rng(0)
    states = (
        rng.normal(size=(40, 64))[rng.integers(40, size=20_000)] + 0.4 * rng.normal(size=(20_000, 64))
    ).astype("f")
    projection = neighbours.Projection.of(states)
    found = neighbours.Neighbours.of(
        neighbours.Keys(projection, projection.keys(states), np.arange(20_000)), np.arange(20_000)
    )
    centred, recalls = projection.keys(states) - 128.0, []
    for query in centred[:50]:
        pages = np.argsort(-found.centres @ query)[: neighbours.PAGES_READ]
        recalls.append(np.isin(np.argsort(-centred @ query)[:32], found.tokens[pages]).mean())
    assert np.mean(recalls) > 0.9


@pytest.mark.parametrize("form", ["optimum", "optimum-merged", "genai-fp32", "genai-last-logits"])
def test_the_graph_gives_what_the_reference_does(zoo, tmp_path, form):
    documents = np.random.default_rng(1).integers(0, 512, (12, 200))
    ids = [*documents[3, :20], *IDS[:20]]
    path = ngm_onnx.transform(
        zoo.model("llama", form),
        tmp_path / "out",
        corpus=index_of(documents, tmp_path).path,
        neighbours=True,
        ngm=False,
    ).model
    states, logits = states_and_logits(ids)
    wanted = np.stack([corpus_reference.mix(path, np.array(ids), logits, states), log_softmax(logits)])
    assert_parity(log_softmax(Driver(path).logits([ids], chunks=[1] * len(ids))[0]), wanted, 2e-3)
    runner = ngm_onnx.Runner(path)
    assert runner.selects_positions
    assert_parity(log_softmax(runner.start(40).step(np.array([ids[:19]]), keep=3)[0]), wanted[:, 16:19], 2e-3)


@pytest.mark.parametrize("form", ["optimum-int8", "genai-int4", "genai-fp16"])
def test_verify_takes_rounded_models(zoo, index, tmp_path, form):
    path = ngm_onnx.transform(
        zoo.model("llama", form), tmp_path / "out", corpus=index.path, neighbours=True
    ).model
    assert ngm_onnx.verify(path, zoo.checkpoint("llama"), ["cpu"]).failures == []


def test_weights_and_neighbours_must_go_together(zoo, index, tmp_path):
    recipe = ngm_onnx.Recipe(corpus=ngm_onnx.CorpusWeights())
    with pytest.raises(ngm_onnx.NgmError, match="fitted without --neighbours"):
        ngm_onnx.transform(
            zoo.model("llama"), tmp_path / "out", corpus=index.path, neighbours=True, recipe=recipe
        )
