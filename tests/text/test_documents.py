import gzip
import json
import random

import pytest

from ngm_onnx import NgmError, read_documents
from ngm_onnx.text import files as texts

LINES = '{"question": "Où est 東京?", "answer": "Жил\u2028шёл"}\n{"question": "b", "answer": 4}\n'


@pytest.mark.parametrize("block_bytes", [3, 1 << 20])
@pytest.mark.parametrize("suffix", [".jsonl", ".JSONL", ".ndjson", ".jsonl.GZ", ".txt", ".TXT.gz"])
@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_everyday_forms_read_like_clean_ones(read, monkeypatch, block_bytes, suffix, bom, newline):
    monkeypatch.setattr(texts, "_BLOCK_BYTES", block_bytes)
    content = (bom + LINES.replace("\n", newline)).encode()
    found = read("mes données" + suffix, gzip.compress(content) if "gz" in suffix.lower() else content)
    assert found == ([LINES] if "txt" in suffix.lower() else ["Où est 東京?\nЖил\u2028шёл", "b\n4"])


@pytest.mark.parametrize(
    ("record", "fields", "text"),
    [
        ({"id": "x", "text": "a"}, None, "a"),
        ({"id": 1, "body": "a"}, None, "a"),
        ({"messages": [{"role": "user", "content": "a"}, {"content": "b"}]}, None, "a\nb"),
        ({"x": "a", "y": ["b", "c"], "z": None}, ["y", "z", "x"], "b\nc\na"),
    ],
)
def test_fields(read, record, fields, text):
    assert read("a.jsonl", f"\n \n{json.dumps(record)}\n\n", fields) == [text]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"x": "a", "y": "b"}', r"a.jsonl, line 1: .*--field from \['x', 'y'\]"),
        ("a.jsonl", '{"kind": "a", "turns": ["b"]}', "line 1: cannot tell"),
        ("a.jsonl", '{"text": "a"}\n\n{"body": "b"}', r"line 3: .*'body'.*'text'"),
        ("a.jsonl", '{"answer": "a"}\n{"question": "b", "answer": "c"}', "line 2: .*--field"),
        ("a.jsonl", '{"text": "a"}\r\n{"text": }', "line 2, column 10"),
        ("a.jsonl", "[1]", "line 1: not a JSON object"),
        ("a.jsonl", "[" * 5000, "line 1"),
        ("a.jsonl", '{"text": {"a": 1}}', "line 1: the field 'text'"),
        ("a.jsonl", r'{"text": "\ud800"}', "line 1: .*surrogates"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2: byte 0xe9"),
        ("a.txt", b"\xef\xbb\xbfa\nb\ncaf\xe9!", "a.txt, line 3: byte 0xe9"),
        ("a.txt", "abc".encode("utf-16"), "UTF-16"),
        ("a.txt.gz", b"plain", "cannot read .*a.txt.gz"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_named_with_the_place(read, name, content, message):
    with pytest.raises(NgmError, match=message):
        read(name, content)


def test_a_missing_field_is_named_beside_those_present(read):
    with pytest.raises(NgmError, match=r"line 1: no field 'body'.*'question', 'answer'"):
        read("a.jsonl", LINES, ["body"])


def test_limits(read, monkeypatch):
    for name in ("bomb.txt.gz", "bomb.jsonl.gz"):
        with pytest.raises(NgmError, match="200 times its size"):
            read(name, gzip.compress(b"a" * (1 << 20)) * 2000)
    monkeypatch.setattr(texts, "MAX_FILE_BYTES", 10)
    monkeypatch.setattr(texts, "MAX_LINE_BYTES", 10)
    for name, content in [("a.txt", LINES), ("a.gz", gzip.compress(b"a" * 99)), ("a.jsonl", LINES)]:
        with pytest.raises(NgmError, match="limit of 10 bytes"):
            read(name, content)


def test_a_missing_path_is_refused_before_any_is_read(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(NgmError, match=r"no such file or folder: .*b\.txt"):
        next(read_documents([tmp_path / "a.txt", tmp_path / "b.txt"]))


def test_damaged_files_are_read_or_refused(read):
    rng, refused = random.Random(0), 0
    for name, whole in [("a.jsonl", LINES.encode()), ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0))]:
        for at in range(len(whole)):
            for content in (whole[:at], whole[:at] + rng.randbytes(1) + whole[at + 1 :]):
                try:
                    read(name, content)
                except NgmError as error:
                    assert name in str(error)
                    refused += 1
    assert refused > 200
