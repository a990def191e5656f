"""Write prompts for the benchmark's draft corpus: python benchmarks/draft_prompts.py DATA COUNT > FILE.jsonl

They are GSM8K's training questions, stubs of Python's standard library and requests to summarise WikiText-2,
4 to 2 to 1 in random order. None shares a problem with the test prompts.
"""

import ast
import json
import random
import sys
import sysconfig
from pathlib import Path

from workloads import code_prompt, records


def stubs() -> list[str]:
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and 60 < len(ast.get_docstring(node) or "") < 500:
                node.body = node.body[:1]
                found.append(code_prompt(ast.unparse(node)))
    return found


def draft_prompts(data: Path, count: int) -> list[str]:
    paragraphs = (data / "wikitext2-valid.txt").read_text(encoding="utf-8").replace("<unk> ", "").splitlines()
    sources = [
        (4, [record["question"] for record in records(data / "gsm8k-train.jsonl")]),
        (2, stubs()),
        (1, ["Summarize: " + text for text in paragraphs if 300 < len(text) < 700]),
    ]
    rng = random.Random(0)
    chosen = [
        text for share, texts in sources for text in rng.sample(texts, min(count * share // 7, len(texts)))
    ]
    rng.shuffle(chosen)
    return chosen


if __name__ == "__main__":
    for prompt in draft_prompts(Path(sys.argv[1]), int(sys.argv[2])):
        print(json.dumps({"prompt": prompt}))
