"""Build the draft corpus of the generation benchmark: python benchmarks/draft_corpus.py MODEL DATA OUT

The best guide to what a model will write is what it wrote before. So the corpus is the model's own answers
to GSM8K's training questions, to requests to summarise WikiText-2, and to stubs of Python's standard library.
It shares no problem with the test prompts.
"""

import argparse
import ast
import json
import random
import sysconfig
from pathlib import Path

from workloads import code_prompt, records

import ngm_onnx
from ngm_onnx.progress import progress

BATCH = 24


def stubs() -> list[str]:
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and 60 < len(ast.get_docstring(node) or "") < 300:
                node.body = node.body[:1]
                found.append(code_prompt(ast.unparse(node)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "output"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    paragraphs = (args.data / "wikitext2-valid.txt").read_text(encoding="utf-8").splitlines()
    sources = [
        (16, [record["question"] for record in records(args.data / "gsm8k-train.jsonl")]),
        (8, stubs()),
        (4, ["Summarize: " + text for text in paragraphs if 300 < len(text) < 700 and "<unk>" not in text]),
    ]
    batches = []
    for count, texts in sources:
        chosen = sorted(random.Random(0).sample(texts, min(count * BATCH, len(texts))), key=len)
        batches += [chosen[start : start + BATCH] for start in range(0, len(chosen), BATCH)]
    generator, answers = ngm_onnx.Generator(args.model), args.output.with_suffix(".jsonl")
    with answers.open("w", encoding="utf-8") as file:
        for batch in progress("answering", batches):
            for result in generator.generate_batch(batch, max_new_tokens=192):
                print(json.dumps({"text": result.text}), file=file, flush=True)
    index = ngm_onnx.build_index([answers], args.model, args.output, force=True)
    print(f"{index.num_documents:,} answers, {index.num_tokens:,} tokens")


if __name__ == "__main__":
    main()
