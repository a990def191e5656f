"""A file of prompts, as people save one."""

import json

import pytest

from ngm_onnx import NgmError
from ngm_onnx.text.prompts import read_prompts

PROMPTS = ["What is 2, 3?", "Où est-il ?"]
USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(tmp_path, name, content, fields=None):
    (tmp_path / name).write_bytes(content.encode())
    return [prompt for _, prompt in read_prompts(tmp_path / name, fields)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "What is 2, 3?\nOù est-il ?"),
        ("A.TXT", "\ufeff\r\nWhat is 2, 3? \r\n \r\nOù est-il ?\r\n\r\n"),
        ("a.jsonl", lines(*({"prompt": text, "completion": "no"} for text in [*PROMPTS, " "]))),
        ("a.jsonl", lines(*({"question": text, "answer": "no"} for text in PROMPTS))),
        ("a.json", json.dumps([{"text": text} for text in PROMPTS], indent=1)),
        ("a.csv", "\ufeffId;Prompt;Completion\r\n1;What is 2, 3?;no\r\n2;Où est-il ?;no\r\n"),
    ],
)
def test_each_form_gives_the_prompts_without_their_answers(tmp_path, name, content):
    assert read(tmp_path, name, content) == PROMPTS


def test_a_conversation_ends_before_its_last_answer(tmp_path):
    content = lines({"messages": [USER, ASSISTANT, USER, ASSISTANT]}, {"messages": [ASSISTANT]})
    assert read(tmp_path, "a.jsonl", content) == [[USER, ASSISTANT, USER]]


def test_fields_are_joined(tmp_path):
    assert read(tmp_path, "a.jsonl", lines({"a": "x", "b": "y", "prompt": "z"}), ["a", "b"]) == ["x\ny"]


@pytest.mark.parametrize(
    ("name", "content", "fields", "message"),
    [
        ("a.txt", "\n \n", None, "has no prompts"),
        ("a.jsonl", "", None, "has no prompts"),
        ("a.txt", "Hi", ["prompt"], "--field is for"),
        ("a.html", "<p>Hi", None, "is a document"),
        ("a.jsonl", lines({"a": "x", "b": "y"}), None, "choose with --field"),
        ("a.jsonl", lines({"prompt": "x"}) + "{", None, "line 2"),
        ("a.jsonl", lines({"a": "x", "b": [USER]}), ["a", "b"], "both chat messages and text"),
    ],
)
def test_refusals(tmp_path, name, content, fields, message):
    with pytest.raises(NgmError, match=message):
        read(tmp_path, name, content, fields)
