"""No test here depends on how long anything takes: where times matter, the clock is a fake."""

import json
import time

import numpy as np
import pytest
from PIL import Image

import ngm_onnx
from ngm_onnx.cli import main
from ngm_onnx.measure.bench import compare
from ngm_onnx.measure.bench.peak import peak_bytes
from ngm_onnx.measure.bench.timing import Ratio, one_round, typical_ratio
from ngm_onnx.measure.bench.work import Case, Side, Work
from ngm_onnx.runtime.decoding import Decoding


@pytest.fixture
def steps(monkeypatch):
    """Each step as (has memory, tokens, context). It takes 1 ms a token, and 10% more with the memory."""
    seen, now, step = [], [0.0], Decoding.step

    def timed(self, tokens, **options):
        logits = step(self, tokens, **options)
        has_memory = "ngm_onnx" in self._runner.session.get_modelmeta().custom_metadata_map
        seen.append((has_memory, tokens.shape[1], self.length))
        now[0] += 1e-3 * tokens.shape[1] * (1.1 if has_memory else 1)
        return logits

    monkeypatch.setattr(Decoding, "step", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(compare, "peak_bytes", lambda side, case: 1)
    return seen


def transformed(zoo, tmp_path, form="optimum"):
    return ngm_onnx.transform(zoo.model("llama", form), tmp_path / "ngm").model


@pytest.mark.parametrize("form", ["optimum", "genai-fp32", "genai-embeds"])
def test_the_sides_take_turns_at_the_stated_length(zoo, tmp_path, steps, form):
    model = transformed(zoo, tmp_path, form)
    found = ngm_onnx.bench(model, lengths=[100], batches=[2], phases=["decode"], seconds=0.2, loads=2)
    (timing,) = found.timings
    assert (timing.ratio.value, timing.base_seconds) == pytest.approx((1.1, 1e-3))
    assert [has_memory for has_memory, *_ in steps[:6]] == [False, True, True, False, False, True]
    assert {(new, context) for _, new, context in steps} == {(1, context) for context in range(69, 101)}


def test_what_is_too_long_is_skipped_and_the_rest_drawn(zoo, tmp_path, steps, capsys):
    options = ["--lengths", "16,512,2048", "--batches", "1", "--seconds", "0.1", "--loads", "2", "--json"]
    assert main(["bench", str(transformed(zoo, tmp_path)), *options, "--plot", str(tmp_path / "a.png")]) == 0
    found = json.loads(capsys.readouterr().out)
    cases = [(timing["case"]["phase"], timing["case"]["length"]) for timing in found["timings"]]
    assert cases == [("prefill", 16), ("decode", 16), ("decode", 512)]
    assert "raise --seconds" in found["skipped"][0]
    assert all("at most 1,024" in reason for reason in found["skipped"][1:])
    assert np.ptp(Image.open(tmp_path / "a.png")) > 0


def test_the_bars_show_the_timings(tmp_path, figures):
    timings = [
        compare.Timing(Case("prefill", 16, 1), 0.003, 0.002, Ratio(1.5, 1.4, 1.6), rounds=9),
        compare.Timing(Case("prefill", 2048, 1), 0.04, 0.05, Ratio(0.8), rounds=9),
        compare.Timing(Case("decode", 16, 8), 0.007, 0.004, Ratio(1.75), rounds=9),
    ]
    ngm_onnx.draw_latency(compare.Benchmark("cpu", timings, [], []), tmp_path / "a.png")
    drawn = {
        axes.get_title(): (
            [label.get_text() for label in axes.get_xticklabels()],
            {bars.get_label(): bars.datavalues.round(6).tolist() for bars in axes.containers},
            [text.get_text() for text in axes.texts],
        )
        for axes in figures[0].axes
    }
    assert drawn == {
        "Prefill, batch 1": (
            ["16", "2,048"],
            {"base": [2, 50], "with memory": [3, 40]},
            ["+50.00%\n[+40.00%, +60.00%]", "-20.00%\n(one run)"],
        ),
        "One decode step, batch 1": ([], {}, ["skipped"]),
        "Prefill, batch 8": ([], {}, ["skipped"]),
        "One decode step, batch 8": (["16"], {"base": [4], "with memory": [7]}, ["+75.00%\n(one run)"]),
    }


def test_a_base_of_its_own_and_no_cache(zoo, tmp_path, steps):
    model, base = transformed(zoo, tmp_path, "optimum-nocache"), zoo.model("llama", "optimum-nocache")
    found = ngm_onnx.bench(base, model, lengths=[8], batches=[1], seconds=0.05, loads=1)
    assert found.timings[0].ratio == Ratio(pytest.approx(1 / 1.1))
    assert found.skipped == ["decode of 1 x 8 tokens: the model has no cache"]


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "no memory"), (["--lengths", "0"], "lengths"), (["--seconds", "nan"], "seconds")],
)
def test_refusals(zoo, capsys, options, message):
    assert main(["bench", str(zoo.model("llama")), *options]) == 1
    assert message in capsys.readouterr().err


def test_peak_memory_counts_the_cache(zoo):
    side = Side(zoo.model("llama", "genai-fp32"), "cpu")
    small, large = (peak_bytes(side, Case("decode", 1024, batch)) for batch in (1, 101))
    cache = 100 * 1024 * 4 * 2 * 32 * 4  # rows, positions, layers, key and value, heads * size, bytes
    assert 0.9 * cache < large - small < 2 * cache


def test_a_prefill_starts_from_an_empty_cache(zoo, steps):
    work = Work(Side(zoo.model("llama"), "cpu").load(), Case("prefill", 8, 1))
    for _ in range(2):
        work.prepare()
        work()
    assert steps == [(False, 8, 8)] * 2


def test_rounds_rotate():
    order, times = [], {}
    for number in range(3):
        one_round(times, {name: lambda name=name: order.append(name) for name in "abc"}, number)
    assert "".join(order) == "abcbcacab"


def test_the_ratio_ignores_drift_interruptions_and_who_goes_first():
    rng = np.random.default_rng(0)
    drift, first = np.linspace(1, 3, 401), np.resize([1.05, 1 / 1.05], 401)
    model, base = (drift * np.where(rng.random(401) < 0.1, 5, 1) for _ in range(2))
    assert typical_ratio(1.003 * model * first, base) == pytest.approx(1.003)


def test_the_interval_covers_the_truth_95_times_in_100():
    ratios = map(Ratio.of, 1.01 * np.exp(np.random.default_rng(0).normal(0, 0.02, (1000, 4))))
    assert 0.93 < np.mean([ratio.low < 1.01 < ratio.high for ratio in ratios]) < 0.97
