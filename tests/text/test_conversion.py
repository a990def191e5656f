"""Tokenizers that were saved with no tokenizer.json."""

import json
import shlex
import subprocess
import sys

import pytest
import sentencepiece
import transformers

from ngm_onnx import NgmError
from ngm_onnx.text.conversion import source_tokenizer
from ngm_onnx.text.tokens import encode, load_tokenizer

ENGLISH, GERMAN = (
    "the house is in the garden and the hand is warm",
    "das Haus ist in dem Garten und die Hand ist warm",
)


def test_the_message_gives_a_command_that_makes_one(zoo, tmp_path):
    folder = zoo.copy("llama", "optimum", tmp_path / "it's a $model").parent
    wanted = encode(load_tokenizer(folder), ENGLISH)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(NgmError, match="convert") as refusal:
        load_tokenizer(folder)
    subprocess.run([sys.executable, *shlex.split(str(refusal.value).partition("run: ")[2])[1:]], check=True)
    assert encode(load_tokenizer(folder), ENGLISH) == wanted


def test_marian_splits_each_language_as_transformers_does(tmp_path):
    pieces = {"</s>": 0, "<unk>": 1, "<pad>": 2}
    for name, text in (("source", ENGLISH), ("target", GERMAN)):
        with (tmp_path / f"{name}.spm").open("wb") as file:
            lines = iter([text, ENGLISH[::-1], GERMAN[::-1]] * 20)
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=lines,
                model_writer=file,
                vocab_size=45,
                hard_vocab_limit=False,
                minloglevel=2,
            )
        model = sentencepiece.SentencePieceProcessor(str(tmp_path / f"{name}.spm"))
        for id_ in range(len(model)):
            pieces.setdefault(model.id_to_piece(id_), len(pieces))
    (tmp_path / "vocab.json").write_text(json.dumps(pieces))
    theirs = transformers.MarianTokenizer(
        *(str(tmp_path / name) for name in ("source.spm", "target.spm", "vocab.json"))
    )
    for text in (ENGLISH, GERMAN, "  the\nGarten "):
        assert source_tokenizer(tmp_path).encode(text).ids == theirs(text).input_ids
        assert encode(load_tokenizer(tmp_path), text) == theirs(text_target=text).input_ids[:-1]
    assert theirs(GERMAN).input_ids != theirs(text_target=GERMAN).input_ids
