"""LongRoPE has one pair of rotary tables for a short sequence, and another for a long one."""

import pytest

from ngm_onnx import Generator
from ngm_onnx.generation import loop
from tests.generation.test_drafting import Scripted
from tests.parity import IDS, expected, transformed
from tests.zoo.architectures import ROPE_SWITCH

ARCH, NEW = "phi3-longrope", 10
OPTIONS = {"max_new_tokens": NEW, "stop_ids": ()}


def greedy(prompt):
    """Each token from a whole pass in PyTorch, so that no cache can hold keys of the wrong tables."""
    ids = list(prompt)
    for _ in range(NEW):
        ids.append(int(expected(ARCH, ids)[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("length", [ROPE_SWITCH - 4, ROPE_SWITCH, ROPE_SWITCH + 1, ROPE_SWITCH + 8])
def test_tokens_are_right_across_the_switch_with_no_chunks_or_drafts(zoo, tmp_path, monkeypatch, length):
    monkeypatch.setattr(loop, "_PREFILL_CHUNK", 4)
    generator, prompt = Generator(transformed(zoo.model(ARCH, "genai-fp32"), tmp_path)), IDS[:length]
    wanted = greedy(prompt)
    generator._drafter = Scripted(prompt + wanted, mistakes=0)
    result = generator.generate(prompt, draft=True, **OPTIONS)
    assert (result.token_ids, result.steps) == (wanted, NEW - 1)
    assert generator.generate_batch([prompt, IDS], **OPTIONS)[0].token_ids == wanted


def test_optimum_keeps_only_the_tables_that_it_traced_so_steps_may_be_cut(zoo, tmp_path, monkeypatch):
    """Here those are the long ones, since its example input is longer than the switch."""
    monkeypatch.setattr(loop, "_PREFILL_CHUNK", 4)
    generator, wanted = Generator(transformed(zoo.model(ARCH), tmp_path)), greedy(IDS)
    generator._drafter = Scripted(IDS + wanted, mistakes=0)
    result = generator.generate(IDS, **OPTIONS)
    assert result.token_ids == wanted
    assert result.steps < NEW / 2
