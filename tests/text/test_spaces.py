"""Spaces at the edge of a phrase, and ids cut inside a character, for each way that a tokenizer has."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from ngm_onnx import build_index
from ngm_onnx.cli import main
from ngm_onnx.text.decoding import TextStream
from ngm_onnx.text.tokens import encode, load_tokenizer

TEXT = "we walk per day, we walk per day\nper day: 猫咪睡觉 we"


def make_tokenizer(form):
    """Each word is one token, with its space or without. Other characters fall back to bytes."""
    space = "Ġ" if "bytes" in form else "▁"
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    if space == "▁":
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz,:"]
    words = [lead + word for lead in (space, "") for word in ("we", "walk", "per", "day")]
    starts = {word[:end]: None for word in words for end in range(2, len(word) + 1)}
    vocabulary = {piece: id_ for id_, piece in enumerate([*pieces, *starts])}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [(s[:-1], s[-1]) for s in starts], byte_fallback=space == "▁")
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps) if space == "▁" else decoders.ByteLevel()
    if form == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif space == "▁":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=form, split=form == "always")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=form == "spaced bytes")
    return tokenizer


@pytest.fixture(params=["prepend", "first", "always", "spaced bytes", "bytes"])
def form(request):
    return request.param


@pytest.fixture
def index(write, form):
    folder = write({"a.txt": TEXT, "tokenizer.json": make_tokenizer(form).to_str()})
    return build_index(folder / "a.txt", folder, folder / "index")


@pytest.fixture
def ask(index, capsys):
    def ask(verb, *words):
        assert main(["index", verb, str(index.path), *words]) == 0
        return capsys.readouterr().out

    return ask


def test_a_phrase_is_found_wherever_it_stands(index, form):
    phrases = [" per day", ", we", "\nper", "咪睡", " 猫", "  per", "per day"]
    counts = [2, 1, 1, 1, 1, 0, 1 if form == "bytes" else 3]
    assert [index.count(phrase) for phrase in phrases] == index.count_batch(phrases).tolist() == counts
    assert [index.search(phrase).occurrences for phrase in phrases] == counts


@pytest.mark.parametrize("verb", ["count", "search"])
def test_hints_name_what_a_space_hides_and_count_nothing_twice(ask, form, verb):
    assert ("and 2 with a space before it" in ask(verb, "per day")) == (form == "bytes")
    assert "(" not in ask("count", "猫")
    assert "(2 without the space at its end" in ask(verb, " walk per ")


def test_a_continuation_has_its_own_spaces(index):
    wanted = index.probabilities(" walk", " per day")
    assert [(index.spell(step.token_id), step.probability) for step in wanted] == [(" per", 1), (" day", 1)]
    assert index.probabilities(" walk ", "per day") == wanted
    assert index.probabilities(index.encode(" walk"), " per day") == wanted
    assert [step.token_id for step in index.probabilities("", " per day")] == [s.token_id for s in wanted]
    for context in (": 猫", index.encode(": 猫")):
        assert [step.probability for step in index.probabilities(context, "咪")] == [1, 1, 1]
    assert [step[1:] for step in index.probabilities(",", " we")] == [(1, 1)]


def test_tokens_are_shown_with_their_space_or_as_bytes(ask):
    assert json.loads(ask("next", " walk", "--json"))["next"][0]["token"] == " per"
    assert json.loads(ask("next", "猫", "--json"))["next"][0]["token"] == "<0xE5>"


def test_a_sample_continues_its_prompt_in_whole_characters(ask):
    assert ask("generate", " walk", "--max-new-tokens", "2") == " walk per day\n"
    assert json.loads(ask("generate", " walk", "--max-new-tokens", "2", "--json"))["text"] == " per day"
    assert ask("generate", "猫", "--max-new-tokens", "7") == "猫咪睡\n"


def test_a_snippet_is_a_part_of_the_text(index):
    assert index.search("咪", margin=4).hits[0].snippet == " 猫咪睡"
    assert index.search("睡", margin=5).hits[0].snippet == "咪睡觉 we"
    assert index.search("睡", margin=2).hits[0].snippet == "睡"


def test_a_stream_cut_anywhere_gives_the_whole_characters_between(index):
    tokenizer = load_tokenizer(index.path)
    ids = encode(tokenizer, TEXT)
    texts = [index.decode(ids[:end]) for end in range(len(ids) + 1)]
    assert all(texts[-1].startswith(text) for text in texts)
    for start in range(len(ids)):
        for end in range(start, len(ids) + 1):
            pieces = []
            stream = TextStream(tokenizer, [], pieces.append, ids[:start])
            assert not any(stream.add(token) for token in ids[start:end])
            assert stream.finish() == "".join(pieces) == texts[end][len(texts[start]) :]


def test_a_stray_byte_spoils_nothing_before_it(index):
    tokenizer = index.tokenizer
    cat, word = index.encode("猫"), index.encode(" we")
    stream = TextStream(tokenizer, ["\n\n"], None)
    assert any(stream.add(token) for token in [*cat, cat[0], *word, *index.encode("\n😀\n\nb")])
    assert stream.finish() == "猫\ufffd we\n😀"
