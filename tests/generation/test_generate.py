"""Our own loop against transformers, and its options."""

import json

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ngm_onnx
from ngm_onnx import Generator, NgmError
from ngm_onnx.generation import loop
from ngm_onnx.generation.sampling import Sampling
from ngm_onnx.text.decoding import TextStream
from tests.parity import FP32, IDS, ROWS, assert_parity, expected, transformed
from tests.zoo.architectures import VOCABULARY

FORMS = [
    ("qwen3", "optimum"),
    ("gpt2", "optimum-merged"),
    ("llama", "optimum-nocache"),
    ("llama", "genai-fp32"),
    ("llama", "genai-last-logits"),
    ("llama", "transformers-js"),
    ("gemma2", "genai-fp32"),
    ("bloom", "optimum"),
]


@pytest.fixture(scope="module")
def llama(zoo):
    return Generator(zoo.model("llama"))


@pytest.mark.parametrize(("arch", "form"), [*FORMS, ("lfm2", "genai-fp32")])
def test_greedy_rows_follow_the_reference_alone_and_in_a_batch(zoo, tmp_path, monkeypatch, arch, form):
    monkeypatch.setattr(loop, "_PREFILL_CHUNK", 4)
    generator = Generator(transformed(zoo.model(arch, form), tmp_path))
    batch = generator.generate_batch(ROWS, max_new_tokens=12, stop_ids=())
    for prompt, row in zip(ROWS, batch, strict=True):
        assert generator.generate(prompt, max_new_tokens=12, stop_ids=()).token_ids == row.token_ids
        wanted = expected(arch, prompt + row.token_ids)[0, len(prompt) - 1 : -1]
        assert row.token_ids == wanted.argmax(1).tolist()


@pytest.mark.parametrize(("arch", "form"), FORMS)
def test_a_rewind_forgets_and_only_the_kept_logits_are_computed(zoo, tmp_path, arch, form):
    runner = ngm_onnx.Runner(transformed(zoo.model(arch, form), tmp_path))
    decoding, wanted = runner.start(40), expected(arch, IDS)
    assert runner.selects_positions
    for kept in (0, 1, 13, 5):
        decoding.step(np.array([IDS[::-1][:9]]))
        decoding.rewind(kept)
        assert_parity(decoding.step(np.array([IDS[kept:]]), keep=6)[0], wanted[:, -6:], FP32)


def test_the_chat_template_is_applied_as_transformers_does(zoo, llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.checkpoint("llama"))
    text = "Héllo {{ 1 + 1 }} 世界"
    messages = [{"role": "user", "content": text}]
    wanted = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert llama.chat.encode(text) == llama.chat.encode(messages) == wanted
    assert llama.chat.encode(text, raw=True) == tokenizer.encode(text) != wanted


def test_streaming_gives_the_text_and_never_half_a_character(llama):
    pieces = []
    result = llama.generate("Hello", max_new_tokens=60, stop_ids=(), on_text=pieces.append)
    assert "".join(pieces) == result.text == llama.chat.tokenizer.decode(result.token_ids).rstrip("\ufffd")
    assert len(pieces) > 5

    text, pieces = "naïve 世界 🙂 end", []
    stream = TextStream(llama.chat.tokenizer, ["🙂 e"], pieces.append)
    assert any(stream.add(token) for token in llama.chat.encode(text, raw=True))
    assert stream.finish() == "".join(pieces) == "naïve 世界 "


def test_a_raw_continuation_keeps_its_first_space_and_a_reply_has_none(zoo, tmp_path):
    graph = zoo.copy("llama", "optimum", tmp_path / "model")
    tokenizer = Tokenizer(models.WordLevel({f"▁w{id_}": id_ for id_ in range(VOCABULARY)}, "▁w0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(graph.with_name("tokenizer.json")))
    generator, pieces = Generator(graph), []
    raw = generator.generate("w5 w6", raw=True, max_new_tokens=3, stop_ids=(), on_text=pieces.append)
    assert "w5 w6" + "".join(pieces) == "w5 w6" + raw.text == tokenizer.decode([5, 6, *raw.token_ids])
    reply = generator.generate("w5 w6", max_new_tokens=3, stop_ids=())
    assert reply.text == tokenizer.decode(reply.token_ids)


def test_stop_tokens_come_from_the_folder(zoo, tmp_path, llama):
    free = llama.generate(IDS, max_new_tokens=8, stop_ids=()).token_ids
    graph = zoo.copy("llama", "optimum", tmp_path / "model")
    graph.with_name("generation_config.json").write_text(json.dumps({"eos_token_id": [999, free[4]]}))
    result = ngm_onnx.generate(graph, IDS, max_new_tokens=8)
    assert (result.token_ids, result.stop_reason) == (free[: free.index(free[4]) + 1], "stop")
    assert result.text == llama.chat.tokenizer.decode(result.token_ids[:-1]).rstrip("\ufffd")


def test_the_context_is_never_overrun(zoo):
    generator = Generator(zoo.model("gpt2"))  # its position table ends there
    limit = generator.runner.context_length
    long, short = generator.generate_batch([[5] * (limit - 3), [5]], max_new_tokens=9, stop_ids=())
    assert (len(long.token_ids), long.stop_reason, len(short.token_ids)) == (4, "context", 9)
    with pytest.raises(NgmError, match="at most"):
        generator.generate([5] * (limit + 1))


def test_a_seed_repeats_a_sample(llama):
    first, again, other = (llama.generate(IDS, temperature=1.5, seed=seed).token_ids for seed in (1, 1, 2))
    assert first == again != other


def test_rounding_in_the_logits_does_not_change_a_sample():
    logits, noise = np.random.default_rng(0).normal(size=(2, 50_000)).astype("f")
    first, second = (
        [Sampling(1.0).choose(row, np.random.default_rng(seed)) for seed in range(100)]
        for row in (logits, logits + 1e-4 * np.sort(noise))
    )
    assert first == second


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1, "top_k": 3}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
    ],
)
def test_sampling_shares(options, shares):
    sampling, rng, logits = Sampling(**options), np.random.default_rng(0), np.log([1, 4, 2, 3], dtype="f")
    counts = np.bincount([sampling.choose(logits, rng) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, shares, atol=0.025)
    assert (counts == 0).tolist() == [share == 0 for share in shares]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ([], {}),
        ([10**6], {}),
        ("\udcff", {}),
        ("a", {"max_new_tokens": 0}),
        ("a", {"temperature": float("nan")}),
        ("a", {"top_k": 0}),
        ("a", {"top_p": 1.5}),
        ("a", {"seed": -1}),
        ("a", {"stop_texts": "one text"}),
    ],
)
def test_bad_requests(llama, prompt, options):
    with pytest.raises(NgmError):
        llama.generate(prompt, **options)
