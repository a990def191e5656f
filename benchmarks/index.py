"""Time the corpus index beside tokengrams and infini-gram. docs/index.md gives the method and the setup."""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from infini_gram.engine import InfiniGramEngine
from tokengrams import MemmapIndex

from ngm_onnx import Index, build_index_from_ids, read_documents
from ngm_onnx.cli.shared import table
from ngm_onnx.measure.bench.timing import Ratio, Times, one_round
from ngm_onnx.text.tokens import find_tokenizer, load_tokenizer, tokenize_documents

SEPARATOR = 0xFFFF  # infini-gram's
DOCUMENT_TOKENS = 1000
QUERIES = 100
PHRASES = 2000


def read_ids(files: list[Path], tokenizer: Path) -> np.ndarray:
    ids = tokenize_documents(read_documents(files), load_tokenizer(tokenizer))
    return np.concatenate(list(ids)).astype(np.uint16)


def grow(real: np.ndarray, size: int) -> np.ndarray:
    """Rows of documents: the real text, then runs of 8 tokens copied from random places in it."""
    starts = np.random.default_rng(0).integers(len(real) - 8, size=max(0, size - len(real)) // 8 + 1)
    runs = np.lib.stride_tricks.sliding_window_view(real, 8)[starts]
    return np.concatenate([real, runs.ravel()])[:size].reshape(-1, DOCUMENT_TOKENS)


def build_ours(documents: np.ndarray, folder: Path, tokenizer: Path) -> None:
    build_index_from_ids(((str(number), ids) for number, ids in enumerate(documents)), tokenizer, folder)


def write_separated(documents: np.ndarray, file: Path) -> None:
    file.parent.mkdir()
    np.pad(documents, ((0, 0), (1, 0)), constant_values=SEPARATOR).tofile(file)


def build_tokengrams(documents: np.ndarray, folder: Path) -> None:
    write_separated(documents, folder / "tokens")
    MemmapIndex.build(str(folder / "tokens"), str(folder / "table"))


def build_infini_gram(documents: np.ndarray, folder: Path) -> None:
    write_separated(documents, folder / "tokenized.0")  # with these two in place, it does not tokenize
    (np.arange(len(documents), dtype=np.uint64) * 2 * (DOCUMENT_TOKENS + 1)).tofile(folder / "offset.0")
    options = ["--data_dir", folder, "--save_dir", folder, "--mem", 8, "--ulimit", 1024]
    command = [sys.executable, "-m", "infini_gram.indexing", *map(str, options)]
    subprocess.run(command, check=True, capture_output=True)


def each(function: Callable[[Any], Any], queries: list[list[int]]) -> Callable[[], None]:
    def run() -> None:
        for query in queries:
            function(query)

    return run


def time_queries(root: Path, documents: np.ndarray, held_out: np.ndarray, rounds: int) -> dict[str, Times]:
    ours = Index(root / "ngm_onnx")
    tokengrams = MemmapIndex(str(root / "tokengrams" / "tokens"), str(root / "tokengrams" / "table"))
    infini = InfiniGramEngine(
        str(root / "infini-gram"), 0, ds_prefetch_depth=0, sa_prefetch_depth=0, od_prefetch_depth=0
    )
    rng, results = np.random.default_rng(1), dict[str, Times]()
    for number in range(rounds + 1):
        contexts = [held_out[end - 64 : end].tolist() for end in rng.integers(64, len(held_out), QUERIES)]
        seen = documents[rng.integers(len(documents), size=PHRASES // 2), 500:508].tolist()
        unseen = [held_out[at : at + 8].tolist() for at in rng.integers(len(held_out) - 8, size=PHRASES // 2)]
        phrases = [ids[: rng.integers(1, 9)] for ids in seen + unseen]
        # tokengrams has no back-off, so it is handed the match. Asking `ours` would fill its cache.
        matches = [ids[64 - infini.infgram_prob(ids, 0)["suffix_len"] :] for ids in contexts]
        lasts = [ids[-1:] for ids in contexts]
        tasks = {
            "next, longest match": {
                "ngm_onnx": each(ours.next, contexts),
                "tokengrams": each(tokengrams.count_next, matches),
                "infini-gram": each(infini.infgram_ntd, contexts),
            },
            "next, bigram": {
                "ngm_onnx": each(partial(ours.next, n=2), lasts),
                "tokengrams": each(tokengrams.count_next, lasts),
                "infini-gram": each(infini.ntd, lasts),
            },
            "sample": {"ngm_onnx": each(lambda ids: ours.sample(ids, 16, 32), contexts)},
        }
        for task, calls in tasks.items():
            one_round(results.setdefault(task, {}), calls, number, QUERIES)
        peers = {"tokengrams": each(tokengrams.count, phrases), "infini-gram": each(infini.count, phrases)}
        counters = {
            "count, batch": partial(ours.count_batch, phrases),
            "count, single": each(ours.count, phrases),
        }
        for task, call in counters.items():
            one_round(results.setdefault(task, {}), {"ngm_onnx": call, **peers}, number, PHRASES)
        counts = ours.count_batch(phrases).tolist()
        assert counts == [tokengrams.count(ids) for ids in phrases]
        assert counts == [infini.count(ids)["count"] for ids in phrases]
    # The first round pages the files in.
    return {task: {name: values[1:] for name, values in times.items()} for task, times in results.items()}


def bytes_in(folder: Path) -> int:
    """Only our index holds a copy of the tokenizer, which does not grow with the corpus."""
    return sum(file.stat().st_size for file in folder.iterdir() if file.name != "tokenizer.json")


def cell(times: Times, name: str) -> str:
    """The median and, for a peer, its time over ours with a 95% interval over the rounds."""
    if name not in times:
        return "-"
    median = statistics.median(times[name])
    text = f"{median:.2f} s" if min(times["ngm_onnx"]) > 0.02 else f"{median * 1e6:.1f} µs"
    if name == "ngm_onnx":
        return text
    ratio = Ratio.of(np.divide(times[name], times["ngm_onnx"]).tolist())
    interval = "one run" if ratio.low is None else f"{ratio.low:.2f} to {ratio.high:.2f}"
    return f"{text}, {ratio.value:.2f}x ({interval})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with GSM8K and WikiText-2")
    parser.add_argument(
        "--millions", type=int, nargs="+", default=[1, 10, 100], help="corpus sizes, in tokens"
    )
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="under 65,535 ids")
    parser.add_argument("--rounds", type=int, default=6, help="of queries")
    parser.add_argument("--json", type=Path, help="write every round's times here")
    args = parser.parse_args()

    tokenizer = find_tokenizer(args.tokenizer)
    real = read_ids([args.data / "gsm8k-train.jsonl", args.data / "wikitext2-valid.txt"], tokenizer)
    held_out = read_ids([args.data / "gsm8k-test.jsonl", args.data / "wikitext2-test.txt"], tokenizer)
    builders: dict[str, Callable[[np.ndarray, Path], None]] = {
        "ngm_onnx": partial(build_ours, tokenizer=tokenizer),
        "tokengrams": build_tokengrams,
        "infini-gram": build_infini_gram,
    }
    peers = ", ".join(f"{name} {version(name)}" for name in list(builders)[1:])
    print(f"{platform.machine()}, {os.cpu_count()} cores; {peers}; {len(real):,} real tokens")
    print("A ratio above 1 means that the peer is slower.")
    everything = {}
    for millions in args.millions:
        documents = grow(real, millions * 1_000_000)
        with tempfile.TemporaryDirectory() as scratch:
            root, builds = Path(scratch), Times()
            for number in range(3 if millions <= 10 else 1):
                for folder in root.iterdir():
                    shutil.rmtree(folder)
                calls = {name: partial(build, documents, root / name) for name, build in builders.items()}
                one_round(builds, calls, number)
            results = {"build": builds, **time_queries(root, documents, held_out, args.rounds)}
            sizes = {name: bytes_in(root / name) / documents.size for name in builders}
        rows = [[task, *(cell(times, name) for name in builders)] for task, times in results.items()]
        rows.append(["bytes a token", *(f"{size:.2f}" for size in sizes.values())])
        print("\n" + table([[f"{millions}M tokens", *builders], *rows]), flush=True)
        everything[millions] = {**results, "bytes a token": sizes}
    if args.json:
        args.json.write_text(json.dumps(everything))


if __name__ == "__main__":
    main()
