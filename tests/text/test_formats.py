"""Tables, arrays, rich documents, markup and base64."""

import base64
import csv
import io
import json
import random
import sys
import zipfile

import pyarrow.parquet
import pytest

from ngm_onnx import NgmError, read_documents

TEXTS = ['She said "no", twice; then left.', "Two\n\nlines\tand 東京", " 007"]
BASE64 = base64.b64encode(random.Random(0).randbytes(400)).decode()
HTML = f"""<?xml version="1.0"?><!DOCTYPE html><html><head><style>p {{}}</style></head><body>
<script>go()</script><!-- note --><h1>Caf&eacute;</h1><p>One <b>w</b>ord
  <a href="there">here</a>.<img src="data:image/png;base64,{BASE64}"></p><svg><text>axis</text></svg>
<ul><li>item</li></ul><table><tr><td>left</td><td>right</td></tr></table></body></html>
<pre>if a:\n    b</pre>"""


def table(separator=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, **options).writerows([["id", "Text"], *enumerate(TEXTS)])
    return out.getvalue()


def parquet(columns):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out)
    return out.getvalue()


def pdf(content):
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    parts = ["<</Type/Catalog/Pages 2 0 R>>", "<</Type/Pages/Kids[3 0 R]/Count 1>>"]
    parts += [f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R/Resources{font}>>"]
    parts += [f"<</Length {len(content)}>>stream\n{content}\nendstream"]
    objects = "".join(f"{number} 0 obj\n{part}\nendobj\n" for number, part in enumerate(parts, 1))
    return f"%PDF-1.4\n{objects}trailer<</Root 1 0 R>>\n%%EOF".encode()


def word(body):
    out, space = io.BytesIO(), "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("word/document.xml", f'<document xmlns="{space}"><body>{body}</body></document>')
    return out.getvalue()


def notebook():
    output = {
        "output_type": "display_data",
        "metadata": {},
        "data": {"image/png": BASE64, "text/plain": "out"},
    }
    cells = [{"cell_type": "markdown", "source": ["# Title\n", "Prose"], "metadata": {}}]
    cells += [{"cell_type": "code", "source": "plot()", "metadata": {}, "outputs": [output]}]
    return json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells})


RICH = {
    "a.HTML": (HTML, ["Café", "One word here.", "item", "left", "right", "if a:", "    b"]),
    "a.pdf": (
        pdf("BT /F 12 Tf 50 700 Td (One line.) Tj 0 -14 Td (Another.) Tj ET"),
        ["One line.", "Another."],
    ),
    "a.docx": (
        word(
            "<p><r><t>Ca</t></r><r><rPr><b/></rPr><t>fé &lt;b&gt;</t><br/><t>next</t></r>"
            "<del><r><delText>struck</delText></r></del></p><tbl><tr><tc><p><r><t>cell</t></r></p></tc></tr></tbl>"
        ),
        ["Café <b>", "next", "cell"],
    ),
    "a.ipynb": (notebook(), ["# Title", "Prose", "plot()"]),
}
RECORDS = {
    "comma.csv": table(),
    "semicolon.CSV": "\ufeff" + table(";"),
    "hint.csv": "sep=;\r\n" + table(";", quoting=csv.QUOTE_ALL),
    "titled.csv": '"Notes, 2024",\r\n,\r\n' + table() + ",\r\n\r\n",
    "joined.csv": table() + "id,Text\r\n",
    "grouped.csv": "# exported, today\nKeys,,Values\n" + table() + "3,Total",
    "tabs.tsv": table("\t"),
    "array.json": json.dumps([{"id": "x", "text": text} for text in TEXTS], indent=1),
    "one-line.json": json.dumps([{"text": text} for text in TEXTS]),
    "lines.json": "\n".join(json.dumps({"text": text}) for text in TEXTS),
    "a.parquet": parquet({"id": [1, 2, 3], "text": TEXTS}),
}


@pytest.mark.parametrize("fields", [None, ["text"]])
@pytest.mark.parametrize("name", RECORDS)
def test_records_give_their_field_and_nothing_else(read, name, fields):
    assert read(name, RECORDS[name], fields) == TEXTS


def test_rows_are_named_by_their_first_line(write):
    path = write({"a.csv": table()}) / "a.csv"
    assert [name for name, _ in read_documents(path)] == [f"{path}:{line}" for line in (2, 3, 6)]


def test_a_column_with_no_text_is_reported(read):
    skipped = []
    assert read("a.csv", "id,text\n1,\n", skipped=skipped) == []
    assert "a.csv has no record with text" in skipped[0]


def test_chosen_fields_keep_their_order(read):
    assert read("a.csv", 'q, a\n1, "2, 3"\n4', ["a", "q"]) == ["2, 3\n1", "4"]
    assert read("a.csv", "text\none, two") == ["one, two"]
    assert read("a.parquet", parquet({"q": ["1", "4"], "a": [2.5, float("nan")]}), ["a", "q"]) == [
        "2.5\n1",
        "4",
    ]
    assert read("a.parquet", parquet({"id": [1, 2], "body": [None, "b"]})) == ["", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id;body\n1;text", r"--field from \['id', 'body'\]"),
        ("a.csv", "no header\ntext\nmore", "cannot tell"),
        ("a.tsv", "id\tbody\n1\ta, b, c, d", r"--field from \['id', 'body'\]"),
        ("a.csv", "text,text\na,b", "two columns"),
        ("a.csv", "id,text\n1,a\n2,b, c", "line 3: more cells"),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tb', "line 2: unexpected end"),
        ("a.json", '[{"text": "a"},\n 3]', "item 2: not a JSON object"),
        ("a.json", '[{"text": "a"},\n]', "line [12], column"),
        ("a.parquet", parquet({"text": [b"\xff"]}), "row 1: .*bytes"),
        ("a.parquet", "PAR1", "cannot read"),
        ("a.pdf", pdf(""), "OCR"),
        *((name, "damaged", "cannot read") for name in ("a.pdf", "a.docx", "a.ipynb")),
        ("a.xlsx", word(""), "save it as CSV"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_file_that_cannot_be_read_rightly_is_refused(read, name, content, message):
    with pytest.raises(NgmError, match=message):
        read(name, content)


@pytest.mark.parametrize("name", RICH)
def test_a_rich_document_gives_its_text(read, name):
    content, lines = RICH[name]
    [text] = read(name, content)
    assert [line for line in text.splitlines() if line] == lines


def test_without_the_extra_they_are_skipped_and_named(write, monkeypatch):
    files = {name: content for name, (content, _) in RICH.items()} | {"a.parquet": RECORDS["a.parquet"]}
    folder, skipped = write(files | {"b.txt": "plain"}), []
    for module in ("lxml.html", "mammoth", "nbformat", "pypdfium2", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    assert [text for _, text in read_documents(folder, skipped=skipped)] == ["plain"]
    for name, skip in zip(sorted(files), skipped, strict=True):
        assert name in skip
        with pytest.raises(NgmError, match="'documents' extra"):
            list(read_documents(folder / name))


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.svg", "<g/>"), ("a.xml", "<a>b</a>"), ("a.rtf", r"{\rtf1 a}"), ("a.plist", '<?xml version="1.0"?>')],
)
def test_markup_goes_in_only_when_asked_for(read, name, content):
    with pytest.raises(NgmError, match="--verbatim"):
        read(name, content)
    assert read(name, content, verbatim=True) == [content]


def test_verbatim_reads_text_files_as_they_are(read):
    for name, content in {"a.html": HTML, "a.ipynb": notebook(), "a.csv": "a,b", "a.json": "[1]"}.items():
        assert read(name, content, verbatim=True) == [content]
    assert read("a.csv", "a,b\n1,2", ["b"], verbatim=True) == ["2"]


def test_base64_is_cut_out_and_the_rest_is_kept(read):
    wrapped = base64.encodebytes(base64.b64decode(BASE64)).decode()
    text, skipped = f"![](data:image/gif;base64,R0lGODlh) a '{BASE64}' b\n{wrapped}c", []
    assert read("a.md", text, skipped=skipped) == ["![]() a '' b\n\nc"]
    assert "base64" in skipped[0]
    assert read("a.jsonl", json.dumps({"text": f"a {BASE64}"})) == ["a "]
    kept = "\n".join(["GATTACA" * 50, "", "0a1b2c" * 50, "", "/usr/lib/Python3" * 5])
    assert read("a.txt", kept) == [kept]
