"""Drafting saves steps and changes nothing else."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

import ngm_onnx
from ngm_onnx import Generator, NgmError
from ngm_onnx.generation.drafting import MAX_DRAFT, Drafter, StepCosts
from ngm_onnx.generation.guessing import Guesser, spell
from tests.parity import IDS, NGM, expected

LONG = {"max_new_tokens": 40, "stop_ids": ()}


class Scripted(Drafter):
    """Drafts from a known continuation, with a mistake at a random place, whatever steps cost."""

    def __init__(self, sequence, mistakes=0.25):
        super().__init__(Guesser())
        self.sequence, self.mistakes, self.rng = sequence, mistakes, np.random.default_rng(0)

    def propose(self, most):
        draft = self.sequence[len(self._context) :][: min(most, 6)]
        return [token ^ (self.rng.random() < self.mistakes) for token in draft]


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1.0, "top_k": 20, "seed": 3}], ids=["greedy", "sampled"]
)
@pytest.mark.parametrize(
    ("arch", "form"),
    [
        ("llama", "optimum"),
        ("llama", "genai-fp32"),
        ("llama", "genai-last-logits"),
        ("qwen2-windowed", "genai-fp32"),
    ],
)
def test_both_memories_stay_right_after_rejected_drafts(zoo, tmp_path, arch, form, sampling):
    model = zoo.model(arch, form)
    own = Generator(model).generate(IDS, **LONG).token_ids
    documents = [("a", IDS + own[:9]), ("b", np.random.default_rng(0).integers(512, size=3000))]
    index = ngm_onnx.build_index_from_ids(documents, model, tmp_path / "index")
    generator = Generator(ngm_onnx.transform(model, tmp_path / "out", corpus=index.path, **NGM).model)
    plain = generator.generate(IDS, draft=False, **LONG, **sampling)
    generator._drafter = Scripted(IDS + plain.token_ids)
    drafted = generator.generate(IDS, **LONG, **sampling)
    assert drafted.token_ids == plain.token_ids != own
    assert 39 / 7 < drafted.steps < plain.steps / 2


def test_stops_and_limits_hold_in_the_middle_of_a_draft(zoo):
    generator = Generator(zoo.model("llama"))
    free = generator.generate(IDS, draft=False, **LONG).token_ids
    generator._drafter = Scripted(IDS + free, mistakes=0)
    for limit in range(1, 10):
        assert generator.generate(IDS, max_new_tokens=limit, stop_ids=()).token_ids == free[:limit]
        stopped = generator.generate(IDS, stop_ids=[free[limit]])
        assert stopped.token_ids == free[: free.index(free[limit]) + 1]


def test_sampling_keeps_the_distribution(zoo):
    """The second token is always drafted as the likeliest one, which a biased rule would favour."""
    generator, prompt, runs = Generator(zoo.model("llama", "genai-fp32")), IDS[:3], 1500

    def top(ids):
        logits = expected("llama", ids)[1, -1].astype(float)
        best = np.argsort(-logits)[:3]
        return zip(best.tolist(), np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True)

    wanted = {(a, b): p * q for a, p in top(prompt) for b, q in top([*prompt, a])}
    generator._drafter = Scripted([*prompt, *max(wanted, key=wanted.get)], mistakes=0)
    options = {"temperature": 1.0, "top_k": 3, "max_new_tokens": 3, "stop_ids": ()}
    results = [generator.generate(prompt, seed=seed, **options) for seed in range(runs)]
    assert {result.steps for result in results} == {1, 2}
    seen = Counter(tuple(result.token_ids[:2]) for result in results)
    assert stats.chisquare([seen[pair] for pair in wanted], runs * np.array([*wanted.values()])).pvalue > 0.01


@pytest.mark.parametrize(("arch", "form"), [("lfm2", "genai-fp32"), ("llama", "optimum-int8")])
def test_it_is_off_where_a_step_cannot_be_undone_or_mixes_its_tokens(zoo, arch, form):
    generator = Generator(zoo.model(arch, form))
    plain = generator.generate(IDS, draft=False, **LONG)
    generator._drafter = Scripted(IDS + plain.token_ids, mistakes=0)
    assert generator.generate(IDS, draft=True, **LONG).steps == plain.steps == 39


def test_each_source_offers_its_longest_match(zoo, tmp_path):
    index = ngm_onnx.build_index_from_ids([("a", [20, 21, 22, 23])], zoo.model("llama"), tmp_path / "index")
    guesser = Guesser(index)
    guesser.remember([30, 31, 32])
    assert guesser.best(spell([1, 2, 3, 9, 2, 4, 1, 2])).token == 3
    assert guesser.best(spell([5, 20, 21])).token == 22
    assert guesser.best(spell([5, 30, 31])).token == 32
    assert guesser.best(spell([5, 31, 32])) is None  # nothing followed, and no match crosses an end


def test_a_draft_corpus_saves_steps_and_keeps_the_tokens(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)  # so that the clock decides nothing
    model, options = zoo.model("llama"), {"temperature": 9, "seed": 0, **LONG}  # a text with no repeats
    plain = ngm_onnx.generate(model, IDS, draft=False, **options)
    like_the_output = [*plain.token_ids[:20], plain.token_ids[20] ^ 1, *plain.token_ids[21:]]
    index = ngm_onnx.build_index_from_ids([("a", like_the_output)], model, tmp_path / "index")
    without = ngm_onnx.generate(model, IDS, **options)
    drafted = ngm_onnx.generate(model, IDS, draft_corpus=index.path, **options)
    assert drafted.token_ids == without.token_ids == plain.token_ids
    assert drafted.steps < without.steps / 2


def test_a_model_drafts_from_its_own_corpus(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)  # so that the clock decides nothing
    model, options = zoo.model("llama"), {"temperature": 9, "seed": 0, **LONG}  # a text with no repeats
    base = ngm_onnx.generate(model, IDS, **options)
    index = ngm_onnx.build_index_from_ids([("a", IDS + base.token_ids)], model, tmp_path / "index")
    generator = Generator(ngm_onnx.transform(model, tmp_path / "out", corpus=index.path, ngm=False).model)
    drafted = generator.generate(IDS, strength=0, **options)
    assert drafted.token_ids == base.token_ids
    assert drafted.steps < base.steps / 3


def test_a_free_place_takes_the_best_guess_however_poor():
    drafter, text = Drafter(Guesser()), [1, 2, 1, 3, 1, 4, 1, 5, 1, 6, 1]
    drafter._costs.slope = 1
    drafter.start(text)
    assert drafter.propose(9) == []
    drafter.start(text, free=1)
    assert (drafter.propose(9), drafter.propose(0)) == ([6], [])


def test_a_draft_corpus_that_is_not_used_is_mentioned_once(zoo, tmp_path, caplog):
    index = ngm_onnx.build_index_from_ids([("a", IDS)], zoo.model("llama"), tmp_path / "index")
    generator, said = Generator(zoo.model("llama"), draft_corpus=index.path), []
    for draft in (None, False, False):
        generator.generate(IDS, max_new_tokens=2, draft=draft)
        said.append(caplog.text.count("the draft corpus is not used"))
    assert said == [0, 1, 1]


def test_a_draft_corpus_must_have_the_same_tokenizer(zoo, tmp_path):
    index = ngm_onnx.build_index_from_ids([("a", IDS)], zoo.model("llama"), tmp_path / "index")
    other = zoo.copy("llama", "optimum", tmp_path / "other").with_name("tokenizer.json")
    other.write_text(other.read_text().replace('"vocab": {', '"vocab": {"new token": 9999,'))
    with pytest.raises(NgmError, match="another tokenizer"):
        Generator(other.parent, draft_corpus=index.path)


@pytest.mark.parametrize(("jump", "slope"), [(0.0, 0.02), (0.4, 0.2)])
def test_costs_are_learnt_from_noisy_steps(jump, slope):
    costs, rng = StepCosts(), np.random.default_rng(0)
    for drafted in rng.choice([0, 0, 1, 3, 8], 200):
        costs.observe(drafted, 0.01 * (1 + jump * (drafted > 0) + slope * drafted) * rng.normal(1, 0.03))
    assert costs.of(6) == pytest.approx(1 + jump + 6 * slope, rel=0.05)


@pytest.mark.parametrize(("slope", "right", "length"), [(0.01, True, MAX_DRAFT), (0.2, False, 0)])
def test_the_draft_is_as_long_as_pays(slope, right, length):
    """On a text that repeats itself, with a model that goes along with it or never does."""
    drafter, rng, text = Drafter(Guesser()), np.random.default_rng(0), list(range(50)) * 4
    drafter.start(text)
    lengths = []
    for _ in range(100):
        draft = drafter.propose(100)
        tokens = (
            [(text[-1] + 1 + i) % 50 for i in range(len(draft) + 1)] if right else [int(rng.integers(50))]
        )
        drafter.observe(len(draft), tokens, 1 + slope * len(draft))
        text += tokens
        lengths.append(len(draft))
    assert np.median(lengths[50:]) == length


@pytest.mark.parametrize("remember", [False, True])
def test_earlier_outputs_are_drafted_from_only_on_request(zoo, monkeypatch, remember):
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)  # so that the clock decides nothing
    generator, sampled = Generator(zoo.model("llama"), remember=remember), {"temperature": 9, "seed": 0}
    first, second = (generator.generate(IDS, **LONG, **sampled).steps for _ in range(2))
    assert second < first / 2 if remember else second == first
    generator.forget()
    assert generator.generate(IDS, **LONG, **sampled).steps == first
