"""The examples in the README and the docs run as they stand, and their links lead somewhere."""

import gzip
import json
import random
import re
import runpy
import shlex
from pathlib import Path

import pytest
import soundfile

import ngm_onnx
from ngm_onnx.cli import main
from tests.speech import sound

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS_MORE = re.compile(r"\./run |HuggingFaceTB/|openai/|--tasks |--device cuda|\bDATA\b")
"""Marks an example that installs, downloads, or needs a GPU or benchmark data."""


def examples(page):
    return [
        (language, code)
        for language, code in BLOCK.findall(page.read_text(encoding="utf-8"))
        if language in ("sh", "python", "toml") and not NEEDS_MORE.search(code)
    ]


def write_texts():
    rng = random.Random(0)
    phrases = ["How many apples did she buy?", "It is two per day.", "The cat sat.", "We went home."]
    Path("notes").mkdir()
    for name in ("notes.txt", "other-notes.txt", "more-notes.txt", "notes/a.txt"):
        Path(name).write_text(" ".join(rng.choices(" ".join(phrases).split(), k=200)))
    line = json.dumps({"question": phrases[0], "answer": phrases[1]})
    Path("prompts.txt").write_text("\n".join(phrases))
    Path("terms.txt").write_text("apples\nper day")
    Path("pairs.jsonl").write_text(json.dumps({"source": phrases[2], "target": "A dog ran far away."}))
    soundfile.write("visit.wav", sound(1), 16_000)
    Path("clips.jsonl").write_text(f"{json.dumps({'audio': 'visit.wav', 'text': phrases[2]})}\n" * 12)
    Path("train.jsonl.gz").write_bytes(gzip.compress(line.encode()))


# hosts.md has a test of its own, which runs each example in its host.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "hosts.md" and examples(page)], ids=lambda page: page.name
)
def test_examples(zoo, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    zoo.copy("llama", "optimum", "model")
    Path("checkpoint").symlink_to(zoo.checkpoint("llama"))
    for arch in ("whisper", "t5") * (page.name == "speech.md"):
        zoo.copy(arch, "optimum", arch)
    monkeypatch.setattr("ngm_onnx.generation.loop._NEW_TOKENS_OF_SPEECH", 8)
    write_texts()
    if page.name != "README.md":
        ngm_onnx.transform("model")
    for language, code in examples(page):
        example = Path(f"example.{language}")
        example.write_text(code, encoding="utf-8")
        if language == "python":
            runpy.run_path(str(example.resolve()))
        elif language == "toml":
            ngm_onnx.Recipe.read(example)
        else:
            for line in code.splitlines():
                if not line.startswith("pip install"):
                    words = re.fullmatch(r"(?:python -m ngm_onnx|ngm-onnx) (.*)", line)[1]
                    assert main(shlex.split(words, comments=True)) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
