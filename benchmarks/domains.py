"""The corpora and test texts of the corpus memory's benchmarks, laid out once in a work folder.

Each domain has a corpus, a text to fit and tune on, and a text to judge on, and no two of them overlap.
"""

import csv
import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path

import ngm_onnx

PACKAGE = "onnx_ir"
"""Released after these models were trained. The defaults are fitted on another package."""
_REPETITIVE = {"onnx_opset", "torch_lib"}
"""Folders of onnxscript that hold one function for each operator."""


@dataclass(frozen=True)
class Domain:
    corpus: Path
    fit: Path
    judge: Path

    def index(self, model: Path) -> Path:
        """Kept in the work folder, and with it any neighbours' keys."""
        path = self.corpus.with_suffix(f".{model.name}.index")
        return path if path.exists() else ngm_onnx.build_index(self.corpus, model, path).path


def prepare(data: Path, work: Path) -> dict[str, Domain]:
    def texts(name: str) -> list[str]:
        return [document.text for document in ngm_onnx.read_documents(data / name)]

    def notes(name: str) -> list[str]:
        with (data / name).open(encoding="utf-8-sig", newline="") as file:
            return [row["section_text"] for row in csv.DictReader(file)]

    problems, (wiki,), calls = (
        texts("gsm8k-test.jsonl"),
        texts("wikitext2-test.txt"),
        texts("earnings21.jsonl"),
    )
    parts = {
        "gsm8k": (texts("gsm8k-train.jsonl"), problems[len(problems) // 2 :], problems[: len(problems) // 2]),
        "wikitext": (texts("wikitext2-valid.txt"), [wiki[len(wiki) // 2 :]], [wiki[: len(wiki) // 2]]),
        "python": _split(_sources(PACKAGE)),
        "other-python": _split(_sources("onnxscript", "rewriter")),
        "whole-python": _split(_sources("onnxscript")),
        "clinical": (notes("mts-train.csv"), notes("mts-test.csv"), notes("mts-valid.csv")),
        "earnings": _split(calls),
    }
    work.mkdir(exist_ok=True)
    domains = {}
    for name, three in parts.items():
        paths = [work / f"{name}-{part}.jsonl" for part in ("corpus", "fit", "judge")]
        for path, documents in zip(paths, three, strict=True):
            write(path, documents)
        domains[name] = Domain(*paths)
    return domains


def write(path: Path, documents: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents), encoding="utf-8")
    return path


def _sources(package: str, folder: str = "") -> list[str]:
    root = Path(importlib.util.find_spec(package).origin).parent / folder
    files = sorted(path for path in root.rglob("*.py") if not path.stem.endswith("_test"))
    files = [path for path in files if not _REPETITIVE.intersection(path.parts)]
    return [path.read_text(encoding="utf-8") for path in files]


def _split(documents: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Of every seven, one is to fit on and one to judge on."""
    return (
        [text for at, text in enumerate(documents) if at % 7 not in (2, 5)],
        documents[2::7],
        documents[5::7],
    )
