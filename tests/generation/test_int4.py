"""A model that rounds its activations is drafted only where that changes no bit of its logits."""

import numpy as np
import pytest

import ngm_onnx
from ngm_onnx import Generator
from ngm_onnx.generation.agreement import least_step
from ngm_onnx.generation.guessing import Guesser
from ngm_onnx.generation.rows import Row
from ngm_onnx.runtime.decoding import Decoding
from tests.generation.test_drafting import LONG, Scripted
from tests.parity import IDS, NGM


@pytest.fixture
def logits_of(monkeypatch):
    """Generates, and returns the result with the logits that each token was chosen from."""
    seen, take = [], Row.take
    monkeypatch.setattr(Row, "take", lambda row, logits: seen.append(logits.copy()) or take(row, logits))

    def run(generator, prompt, **options):
        seen.clear()
        return generator.generate(prompt, **options), np.array(seen)

    return run


@pytest.fixture
def generator(zoo, tmp_path):
    model, text = zoo.model("llama", "genai-int4"), np.random.default_rng(0).integers(512, size=3000)
    index = ngm_onnx.build_index_from_ids([("a", text)], model, tmp_path / "index")
    return Generator(ngm_onnx.transform(model, tmp_path / "out", corpus=index.path, **NGM).model)


def assert_drafts_change_no_bit(logits_of, generator, prompt, **options):
    plain, wanted = logits_of(generator, prompt, draft=False, **options)
    for mistakes in (0, 0.4):
        generator._drafter = Scripted(prompt + plain.token_ids, mistakes)
        drafted, logits = logits_of(generator, prompt, **options)
        assert np.array_equal(logits, wanted)
        assert drafted.steps < plain.steps == len(plain.token_ids) - 1
    return plain


@pytest.mark.parametrize("prompt", [IDS, IDS[:1]], ids=["long", "one token"])
def test_it_is_drafted_by_default_with_the_same_logits(logits_of, generator, prompt):
    assert_drafts_change_no_bit(logits_of, generator, prompt, **LONG)


@pytest.mark.parametrize("room", [7, 8, 14])
def test_that_holds_up_to_the_end_of_the_context(logits_of, generator, room):
    prompt = np.random.default_rng(0).integers(512, size=generator.runner.context_length - room).tolist()
    plain = assert_drafts_change_no_bit(logits_of, generator, prompt, **LONG)
    assert (plain.stop_reason, len(plain.token_ids)) == ("context", room + 1)


@pytest.mark.real
def test_it_holds_for_a_real_model_across_the_attention_kernels_blocks(zoo, logits_of):
    generator = Generator(zoo.model("smollm2", "genai-int4"))
    prompt = generator.chat.encode("The quick brown fox jumps over the lazy dog. " * 60, raw=True)[:500]
    assert_drafts_change_no_bit(logits_of, generator, prompt, **LONG)


@pytest.mark.real
def test_with_no_guess_the_models_own_hunches_save_steps_and_change_no_bit(zoo, logits_of, monkeypatch):
    monkeypatch.setattr(Guesser, "best", lambda *_: None)
    generator, prompt = Generator(zoo.model("smollm2", "genai-int4")), "Why do cats purr?"
    plain, wanted = logits_of(generator, prompt, draft=False)
    drafted, logits = logits_of(generator, prompt)
    assert np.array_equal(logits, wanted)
    assert drafted.steps < plain.steps


def disturb(monkeypatch, lengths):
    """As on a processor whose kernels for steps of these lengths differ in the last bit."""
    step = Decoding.step

    def other_kernel(self, tokens, *args, **options):
        logits = step(self, tokens, *args, **options)
        return np.nextafter(logits, np.inf) if tokens.shape[1] in lengths else logits

    monkeypatch.setattr(Decoding, "step", other_kernel)


@pytest.mark.parametrize(("lengths", "least"), [({1}, 2), ({3}, None), ({1, 2}, None)])
def test_the_trial_finds_which_steps_agree(generator, monkeypatch, lengths, least):
    disturb(monkeypatch, lengths)
    assert least_step(generator.runner) == least


@pytest.mark.parametrize(("lengths", "sampling"), [({3}, {}), (set(), {"temperature": 1.0, "seed": 0})])
def test_where_steps_disagree_or_tokens_are_sampled_it_takes_asking(
    generator, monkeypatch, lengths, sampling
):
    disturb(monkeypatch, lengths)
    plain = generator.generate(IDS, draft=False, **LONG, **sampling)
    generator._drafter = Scripted(IDS + plain.token_ids, mistakes=0)
    by_default = generator.generate(IDS, **LONG, **sampling)
    assert (by_default.token_ids, by_default.steps) == (plain.token_ids, 39)
    assert generator.generate(IDS, draft=True, **LONG, **sampling).steps < 39
