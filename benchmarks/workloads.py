"""The prompts of the generation benchmark. The even ones tuned the drafter; the odd ones give figures."""

import json
from pathlib import Path

TARGETS = ("summaries", "RAG", "maths", "code")
"""The workloads with something to copy. The others show that drafting costs nothing where it can't help."""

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
