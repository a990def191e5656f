"""Any layers, sizes and gate; padding anywhere; a cache that is rewound."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import ngm_onnx
from tests.driver import Driver
from tests.parity import (
    FP16,
    FP32,
    IDS,
    assert_parity,
    assert_parity_however_fed,
    expected,
    pytorch,
    transformed,
)

both_exporters = pytest.mark.parametrize("form", ["optimum", "genai-fp32"])


@both_exporters
@pytest.mark.parametrize(
    "settings",
    [
        *[{"layers": layers} for layers in ([0], [1], [2], [3], [0, 1, 2, 3])],
        *[{"gate": gate} for gate in ("signed", "none")],
        {"ngrams": [1]},
        {"ngrams": [16]},
        {"ngrams": [1, 5, 12]},
        {"ngrams": list(range(1, 17)), "scale": 1.0},
        {"scale": -3.0},
    ],
    ids=str,
)
def test_settings(zoo, tmp_path, form, settings):
    path = transformed(zoo.model("qwen3", form), tmp_path, **settings)
    assert_parity_however_fed(path, IDS, expected("qwen3", IDS, **settings))


def test_the_defaults(zoo, tmp_path):
    path = ngm_onnx.transform(zoo.model("qwen3"), tmp_path / "ngm").model
    assert_parity_however_fed(path, IDS, expected("qwen3", IDS, layers=[1], scale=0.1), 1e-4)


@both_exporters
def test_scale_zero_gives_the_base_model(zoo, tmp_path, form):
    base = zoo.model("llama", form)
    logits = [
        Driver(path).logits([IDS], chunks=[18, 1, 1]) for path in (base, transformed(base, tmp_path, scale=0))
    ]
    np.testing.assert_allclose(*logits, rtol=0, atol=2e-5)


MASKS = {
    "left": ["111111111111111111111111", "000000000000000000000001", "000000000000000000011111"],
    "right": ["111111111111111111111111", "100000000000000000000000", "111110000000000000000000"],
    "holes": ["010110011100010100000001", "110000000000000000000011", "101010101010101010101011"],
}


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize(
    ("arch", "form"),
    [("llama", "optimum"), ("gpt2", "optimum"), ("llama", "optimum-nocache"), ("llama", "optimum-merged")],
)
def test_each_row_of_a_padded_batch_equals_its_solo_run(zoo, tmp_path, arch, form, padding):
    mask = np.array([list(map(int, row)) for row in MASKS[padding]])
    ids = np.random.default_rng(0).integers(512, size=mask.shape)  # padding need not be the padding token
    settings = {"ngrams": [2, 3, 5]}
    graph = Driver(transformed(zoo.model(arch, form), tmp_path, **settings))
    cached = [[5, 9, 1, 7, 2], [1] * 24] if graph.empty_cache(1) else []
    for chunks in [None, *cached]:
        for row, real, logits in zip(ids, mask == 1, graph.logits(ids, mask, chunks), strict=True):
            assert_parity(logits[real], expected(arch, row[real], **settings))


@both_exporters
@pytest.mark.parametrize("kept", [0, 1, 6])
def test_a_cropped_cache_forgets_what_was_cut_off(zoo, tmp_path, form, kept):
    graph = Driver(transformed(zoo.model("llama", form), tmp_path))
    _, cache = graph.step([IDS[:12]], np.ones((1, 12)), graph.empty_cache(1))
    cache = {name: tensor[:, :, :kept] for name, tensor in cache.items()}
    logits, _ = graph.step([IDS[15:]], np.ones((1, kept + 5)), cache)
    assert_parity(logits[0], expected("llama", IDS[:kept] + IDS[15:])[:, kept:])


def test_a_fixed_buffer_full_of_stale_values_under_a_mask_padded_to_its_length(zoo, tmp_path):
    """As GenAI feeds a model under CUDA graphs: a position can come only from the mask's sum."""
    graph, size, logits = Driver(transformed(zoo.model("llama", "genai-fp32"), tmp_path)), 32, []
    cache = {name: np.full((1, 2, size, 16), 200, np.float32) for name in graph.empty_cache(1)}
    for start, end in pairwise([0, 1, 2, 9, 10, 11, 19, 20]):
        new, cache = graph.step([IDS[start:end]], [np.arange(size) < end], cache)
        logits += list(new[0])
    assert_parity(np.array(logits), expected("llama", IDS))


def after_dropping(path, dropped, steps=4):
    """Logits once an app has cut the oldest positions off the cache, and kept counting positions."""
    graph, rows = Driver(path), np.array([IDS])
    _, cache = graph.step(rows[:, :-steps], np.ones((1, len(IDS) - steps)), graph.empty_cache(1))
    cache = {name: tensor[:, :, dropped:] for name, tensor in cache.items()}
    feeds = graph.feeds(rows[:, -steps:], np.ones((1, len(IDS) - dropped)), cache)
    if "position_ids" in feeds:
        feeds["position_ids"] += dropped
    return graph.session.run(["logits"], feeds)[0][0]


def without_attending_to(dropped, steps=4, **settings):
    """The same in PyTorch, with NGM and without: the last tokens do not see the first."""
    sees = torch.ones(len(IDS), len(IDS)).tril().bool()
    sees[-steps:, :dropped] = False
    mask = torch.where(sees, 0.0, -1e9)[None, None]
    model = pytorch("llama")
    with model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": mask}), with_kwargs=True
    ):
        return expected(model, IDS, **settings)[:, -steps:]


@pytest.mark.parametrize(
    ("form", "tolerance"), [("optimum", FP32), ("genai-dml", FP16), ("genai-positions", FP32)]
)
def test_an_app_may_drop_its_oldest_positions(zoo, tmp_path, form, tolerance):
    assert_parity(
        after_dropping(transformed(zoo.model("llama", form), tmp_path), 5), without_attending_to(5), tolerance
    )


def test_where_the_history_is_packed_dropping_breaks_the_base_too(zoo):
    """Its attention takes positions from the cache's length, so the kept keys are then turned wrongly."""
    base = zoo.model("llama", "genai-fp32")
    np.testing.assert_allclose(after_dropping(base, 0), without_attending_to(0)[1], atol=FP32)
    assert np.abs(after_dropping(base, 5) - without_attending_to(5)[1]).max() > 1000 * FP32
