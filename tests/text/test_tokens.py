import itertools
import json
import random

import pytest

from ngm_onnx import NgmError
from ngm_onnx.text import tokens
from ngm_onnx.text.documents import Document

ALPHABET = "ab▁\n."
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
PREPEND = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]


@pytest.mark.parametrize(
    "settings", [{"pre_tokenizer": METASPACE}, {"normalizer": {"type": "Sequence", "normalizers": PREPEND}}]
)
def test_pieces_give_the_ids_of_the_whole(tmp_path, monkeypatch, settings):
    """These tokenizers mark the start of a text, and merge across the ends of words."""
    rng = random.Random(0)
    merges = rng.sample(list(itertools.product(ALPHABET, repeat=2)), 12)
    vocab = {token: id_ for id_, token in enumerate([*ALPHABET, *map("".join, merges)])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model} | settings))
    tokenizer = tokens.load_tokenizer(tmp_path)
    monkeypatch.setattr(tokens, "_PIECE_CHARACTERS", 200)
    monkeypatch.setattr(tokens, "_BATCH_CHARACTERS", 1000)
    documents = [
        Document("", "".join(rng.choices("aabb \n.", k=size))) for size in (0, 20_000, 5, 0, 201, 900)
    ]
    assert len(list(tokens._pieces(documents[1], tokenizer))) > 20
    found = [ids.tolist() for ids in tokens.tokenize_documents(documents, tokenizer)]
    assert found == [tokens.encode(tokenizer, document.text) for document in documents]


def test_a_text_that_cannot_be_cut_is_refused(word_tokenizer):
    document = Document("genome.txt", "a" * (tokens.MAX_UNBROKEN_CHARACTERS + 1))
    with pytest.raises(NgmError, match=r"genome\.txt runs for over"):
        next(tokens.tokenize_documents([document], tokens.load_tokenizer(word_tokenizer(5))))


def test_a_tokenizer_is_found_from_a_model_and_never_truncates(word_tokenizer):
    file = word_tokenizer(5, truncation={"max_length": 2, "strategy": "LongestFirst", "stride": 0})
    folder = file.parent
    (folder / "onnx").mkdir()
    (folder / "other").mkdir()
    models = [folder / "model.onnx", folder / "onnx" / "model.onnx"]
    for model in models:
        model.touch()
    for source in (file, folder, folder / "onnx", *models):
        assert tokens.encode(tokens.load_tokenizer(source), "w1 w2 w3") == [1, 2, 3]
    with pytest.raises(NgmError, match="there is no tokenizer"):
        tokens.load_tokenizer(folder / "other")
    with pytest.raises(NgmError, match="no such file"):
        tokens.load_tokenizer(folder / "missing.onnx")
    file.write_text('{"model": 1}')
    with pytest.raises(NgmError, match="cannot load the tokenizer"):
        tokens.load_tokenizer(folder)


def test_the_fingerprint_depends_on_what_ids_mean_alone(tmp_path):
    def of(vocab, added=(), **settings):
        added = [{"id": id_, "content": token} for token, id_ in added]
        (tmp_path / "t.json").write_text(
            json.dumps({"model": {"vocab": vocab}, "added_tokens": added} | settings)
        )
        return tokens.fingerprint(tmp_path / "t.json")

    plain = of({"a": 0, "b": 1})
    assert plain == of({"b": 1, "a": 0}, pre_tokenizer=METASPACE) == of({"a": 0}, [("b", 1)])
    assert plain == of([["a", -1.0], ["b", -2.0]], [("b", 1)])
    assert plain != of({"a": 1, "b": 0})
    assert plain != of({"a": 0, "b": 1}, [("c", 2)])
    with pytest.raises(NgmError, match="no tokenizer's vocabulary"):
        of(None)
