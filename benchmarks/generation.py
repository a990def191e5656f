"""Decoding speed against llama.cpp, onnxruntime-genai and PyTorch hooks. See docs/benchmarks.md."""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
from domains import write
from llama_cpp import LlamaCpp, peak_in
from sides import OneTokenAStep, Side, genai_sides, load_in_turn, ours, with_hooks
from speed_ups import HOOKS, NO_DRAFT, PLAIN, Results, report
from workloads import prompts, repository

import ngm_onnx
from ngm_onnx.cli.shared import integers
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.progress import progress
from ngm_onnx.text.chat import Chat

DEFAULT = "ours, default"
_IN_A_NEW_PROCESS = """
import json, sys, ngm_onnx
model, ids, most = json.load(sys.stdin)
ngm_onnx.generate(model, ids, max_new_tokens=most)
print(open("/proc/self/status").read())
"""


def our_sides(model: Path, corpora: list[ngm_onnx.Index], temperature: float) -> dict[str, Side]:
    runner, options = ngm_onnx.Runner(model), {"temperature": temperature, "seed": 0}
    generator = ngm_onnx.Generator(runner)
    sides: dict[str, Side] = {PLAIN: partial(ours, OneTokenAStep(runner), **options)}
    if runner.rounds_activations:
        sides[NO_DRAFT] = partial(ours, generator, draft=False, **options)
    sides[DEFAULT] = partial(ours, generator, **options)
    if runner.rounds_activations and temperature:
        sides["ours, --draft"] = partial(ours, generator, draft=True, **options)
    for corpus in corpora:
        drafting = ngm_onnx.Generator(runner, draft_corpus=corpus.path)
        sides[f"ours, {corpus.num_tokens:,} tokens to draft from"] = partial(ours, drafting, **options)
    return sides


def our_peak(model: Path, ids: list[int], most: int) -> int:
    request = json.dumps([str(model), ids, most])
    return peak_in(
        subprocess.check_output([sys.executable, "-c", _IN_A_NEW_PROCESS], input=request, text=True)
    )


def first_part(index: ngm_onnx.Index, tokens: int, scratch: Path) -> ngm_onnx.Index:
    documents = list(index.each_document())
    count = sum(total <= tokens for total in accumulate(len(ids) for _, ids in documents))
    return ngm_onnx.build_index_from_ids(documents[:count], index.tokenizer_file, scratch / f"{tokens}.index")


def measure(args: argparse.Namespace, scratch: Path) -> Results:
    model, corpora, texts = args.model, [], []
    if args.draft_corpus:
        whole = ngm_onnx.Index(args.draft_corpus)
        corpora = [*(first_part(whole, tokens, scratch) for tokens in args.draft_sizes), whole]
        texts = [whole.decode(ids) for _, ids in whole.each_document()]
    if args.repository:
        texts, passages = repository(not args.tuning, args.prompts)
        model = ngm_onnx.transform(
            model, scratch / "model", corpus=write(scratch / "files.jsonl", texts)
        ).model
        workloads = {"repository": passages}
    else:
        workloads = {
            n: t for n, t in prompts(args.data, not args.tuning).items() if n in (args.workloads or [n])
        }
    others = {HOOKS: with_hooks(args.hooks)} if args.hooks else {}
    if args.gguf:
        others |= LlamaCpp(args.llama_cpp, args.gguf).sides(args.lookup, texts, scratch)

    encode, rng = Chat(ModelFiles.find(model).folder).encode, np.random.default_rng(0)
    jobs = [
        (name, encode(text, args.repository))
        for name, some in workloads.items()
        for text in some[: args.prompts]
    ]
    loaders = [partial(our_sides, model, corpora, args.temperature), partial(genai_sides, args.genai)]
    results: Results = {}
    for number, (name, ids) in enumerate(progress("prompts", jobs)):
        sides = load_in_turn(loaders, number) | others
        row = {side: sides[side](ids, args.max_new_tokens) for side in rng.permutation(list(sides)).tolist()}
        if len(ids) == max(len(ids) for _, ids in jobs):
            row[DEFAULT] = row[DEFAULT]._replace(peak_bytes=our_peak(model, ids, args.max_new_tokens))
        results.setdefault(name, []).append({side: row[side] for side in sides})
        sides.clear()
        if args.log:
            args.log.write_text(json.dumps(results))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path, help="a transformed model")
    parser.add_argument("--gguf", type=Path, help="its base, for llama.cpp")
    parser.add_argument(
        "--llama-cpp", type=Path, default=Path("build/bin"), metavar="DIR", help="its programs"
    )
    parser.add_argument("--lookup", type=integers, nargs="+", default=[(3, 3), (2, 3)], metavar="KEY,DRAFT")
    parser.add_argument("--genai", metavar="BASE", help="its base, as a GenAI folder")
    parser.add_argument("--hooks", metavar="HF_ID", help="its base in PyTorch")
    parser.add_argument("--draft-corpus", metavar="INDEX")
    parser.add_argument(
        "--draft-sizes", type=integers, default=(), help="also try only so many of its tokens"
    )
    parser.add_argument(
        "--repository", action="store_true", help="complete code, with the rest as the corpus"
    )
    parser.add_argument("--workloads", nargs="+")
    parser.add_argument("--prompts", type=int, default=10, help="of each workload")
    parser.add_argument("--max-new-tokens", type=int, default=192)
    parser.add_argument("--temperature", type=float, default=0.0, help="for our sides")
    parser.add_argument("--tuning", action="store_true", help="use the prompts that tuned the drafter")
    parser.add_argument("--log", type=Path, help="write every run here as JSON")
    args = parser.parse_args()
    if args.temperature and (args.gguf or args.genai or args.hooks):
        parser.error("only our own sides sample")
    with tempfile.TemporaryDirectory() as scratch:
        print(report(measure(args, Path(scratch))))


if __name__ == "__main__":
    main()
