"""The prompts of the generation benchmark. The even ones tuned the drafter; the odd ones give figures."""

import importlib.util
import json
import random
from pathlib import Path

TARGETS = ("summaries", "RAG", "maths", "code")
"""The workloads with something to copy. The others show that drafting costs nothing where it can't help."""

REPOSITORIES = ("onnxscript.rewriter", "onnx_ir")
"""To tune on, and to give figures. Both are newer than the models."""
_LINES_OF_CONTEXT = 30

_SPEC_BENCH = {
    "summaries": "summarization",
    "RAG": "rag",
    "maths": "math_reasoning",
    "writing": "writing",
    "translation": "translation",
}


def records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def code_prompt(stub: str) -> str:
    return f"Complete this Python function.\n\n```python\n{stub.strip()}\n```"


def prompts(data: Path, held_out: bool) -> dict[str, list[str]]:
    questions = records(data / "spec-bench.jsonl")
    found = {
        name: [question["turns"][0] for question in questions if question["category"] == category]
        for name, category in _SPEC_BENCH.items()
    }
    found["code"] = [code_prompt(task["prompt"]) for task in records(data / "humaneval.jsonl")]
    return {name: found[name][held_out::2] for name in (*TARGETS, "writing", "translation")}


def repository(held_out: bool, count: int = 20) -> tuple[list[str], list[str]]:
    """A package's files, less every fifth; and from the rest, passages that end at a function's heading."""
    root = Path(importlib.util.find_spec(REPOSITORIES[held_out]).origin).parent
    files = [
        path.read_text(encoding="utf-8") for path in sorted(root.rglob("*.py")) if "_test" not in path.stem
    ]
    passages = []
    for lines in (text.splitlines() for text in files[::5]):
        headings = [
            at for at, line in enumerate(lines) if line.lstrip().startswith("def ") and line.endswith(":")
        ]
        passages += ["\n".join(lines[max(at - _LINES_OF_CONTEXT, 0) : at + 1]) for at in headings]
    del files[::5]
    return files, random.Random(0).sample(passages, count)


def loops(tokens: list[int]) -> bool:
    """Whether half of an answer's 8-grams repeat earlier ones of its own."""
    grams = [tuple(tokens[i : i + 8]) for i in range(len(tokens) - 7)]
    return len(set(grams)) < len(grams) / 2
