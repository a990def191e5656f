"""Time the corpus index beside tokengrams and infini-gram. docs/index.md gives the method and the setup."""

import argparse
import json
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ngm_onnx import Index, build_index_from_ids, read_documents
from ngm_onnx.cli.shared import table
from ngm_onnx.corpus.pruning import choose_passages, stretches
from ngm_onnx.corpus.sorting import cores
from ngm_onnx.measure.bench.timing import Ratio, Times, one_round
from ngm_onnx.text.tokens import find_tokenizer, load_tokenizer, tokenize_documents

OURS = "ngm_onnx"
SEPARATOR = 0xFFFF  # infini-gram's
MILLION = 1_000_000
DOCUMENT_TOKENS = 1000
MEAN_RUN, COPIED_DOCUMENTS = 4, 0.02
QUERIES, PHRASES, WARM_UP_ROUNDS = 200, 2000, 3
TEXT_FILES = 100

Results = dict[str, Times]


class Data(NamedTuple):
    tokenizer: Path
    real: np.ndarray
    held_out: np.ndarray

    @classmethod
    def read(cls, folder: Path, tokenizer: Path) -> "Data":
        def ids(*names: str) -> np.ndarray:
            texts = read_documents([folder / name for name in names])
            return np.concatenate(list(tokenize_documents(texts, load_tokenizer(tokenizer)))).astype(
                np.uint16
            )

        real = ids("wikitext2-valid.txt", "gsm8k-train.jsonl")
        return cls(tokenizer, real, ids("gsm8k-test.jsonl", "wikitext2-test.txt"))

    def million(self, number: int) -> np.ndarray:
        """Rows of documents. The first million is real text; later ones are short runs from all over it."""
        if number == 0:
            return self.real[:MILLION].reshape(-1, DOCUMENT_TOKENS)
        rng = np.random.default_rng(number)
        lengths = rng.geometric(1 / MEAN_RUN, int(1.1 * MILLION / MEAN_RUN))
        places = np.repeat(rng.integers(len(self.real), size=len(lengths)), lengths)[:MILLION]
        documents = self.real.take(places + np.arange(MILLION), mode="wrap").reshape(-1, DOCUMENT_TOKENS)
        copies, originals = rng.integers(len(documents), size=(2, int(COPIED_DOCUMENTS * len(documents))))
        documents[copies] = documents[originals]
        return documents

    def corpus(self, millions: int) -> np.ndarray:
        return np.concatenate([self.million(number) for number in range(millions)])

    def queries(self, seen: np.ndarray, number: int) -> tuple[list[list[int]], list[list[int]]]:
        """A round's contexts, and its phrases: half from the documents `seen`, and half from other text."""
        rng, text = np.random.default_rng(number), self.held_out
        contexts = [text[end - 64 : end].tolist() for end in rng.integers(64, len(text), QUERIES)]
        phrases = seen[rng.integers(len(seen), size=PHRASES // 2), 500:508].tolist()
        phrases += [text[at : at + 8].tolist() for at in rng.integers(len(text) - 8, size=PHRASES // 2)]
        return contexts, [ids[: rng.integers(1, 9)] for ids in phrases]


def distinct_shares(ids: np.ndarray) -> str:
    """Of the 2-, 4- and 8-grams, told apart by a 64-bit hash."""
    hashes, shares = np.zeros(len(ids) - 8, np.uint64), []
    for n in range(1, 9):
        hashes *= 0x9E3779B97F4A7C15
        hashes += ids[n - 1 : n - 9]
        if n in (2, 4, 8):
            ordered = np.sort(hashes)
            shares.append(f"{np.mean(ordered[1:] != ordered[:-1]):.0%} of {n}-grams")
    return ", ".join(shares)


def build_ours(documents: Any, folder: Path, tokenizer: Path, shard_tokens: int | None = None) -> Index:
    named = ((str(number), ids) for number, ids in enumerate(documents))
    return build_index_from_ids(named, tokenizer, folder, shard_tokens=shard_tokens)


def write_separated(documents: Any, file: Path) -> None:
    file.parent.mkdir()
    separator = np.array([SEPARATOR], np.uint16)
    np.concatenate([part for ids in documents for part in (separator, ids)]).tofile(file)


def build_tokengrams(documents: Any, folder: Path) -> None:
    from tokengrams import MemmapIndex

    write_separated(documents, folder / "tokens")
    MemmapIndex.build(str(folder / "tokens"), str(folder / "table"))


def build_infini_gram(documents: Any, folder: Path) -> None:
    write_separated(documents, folder / "tokenized.0")  # with these two in place, it does not tokenize
    np.cumsum([0, *(2 * (len(ids) + 1) for ids in documents[:-1])], dtype=np.uint64).tofile(
        folder / "offset.0"
    )
    options = ["--data_dir", folder, "--save_dir", folder, "--mem", 8, "--ulimit", 1024]
    run_module("infini_gram.indexing", *options)


PEERS = {"tokengrams": build_tokengrams, "infini-gram": build_infini_gram}


def run_module(*words: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, words)], check=True, capture_output=True)


def time_builds(builders: dict[str, Callable[[Path], object]], root: Path, rounds: int) -> Times:
    """The last round's indexes stay in `root`."""
    times = Times()
    for number in range(rounds):
        for name in builders:
            shutil.rmtree(root / name, ignore_errors=True)
        one_round(times, {name: partial(build, root / name) for name, build in builders.items()}, number)
    return times


def each(function: Callable[[Any], Any], queries: list[list[int]]) -> Callable[[], None]:
    def run() -> None:
        for query in queries:
            function(query)

    return run


def singly(phrases: list[list[int]]) -> list[list[int]]:
    return phrases[:: PHRASES // QUERIES]


def cold(index: Index, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """With our cache of frequent matches emptied before every query."""
    return lambda query: (index._matcher.kept_tally.cache_clear(), function(query))


def our_queries(index: Index, contexts: list[list[int]], phrases: list[list[int]]) -> dict[str, Any]:
    return {
        "next, longest match": each(cold(index, index.next), contexts),
        "next, bigram": each(cold(index, partial(index.next, n=2)), contexts),
        "sample": each(cold(index, lambda ids: index.sample(ids, 16, 32)), contexts),
        "count, batch": partial(index.count_batch, phrases),
        "count, single": each(index.count, singly(phrases)),
    }


def time_queries(calls_of: Callable[[int], dict[str, dict[str, Any]]], rounds: int) -> Results:
    """`calls_of` gives a round's calls, by task and by who answers."""
    results = Results()
    for number in range(WARM_UP_ROUNDS + rounds):
        for task, calls in calls_of(number).items():
            one_round(
                results.setdefault(task, {}), calls, number, PHRASES if task == "count, batch" else QUERIES
            )
    return {
        task: {name: values[WARM_UP_ROUNDS:] for name, values in times.items()}
        for task, times in results.items()
    }


def queries_beside_peers(data: Data, root: Path, documents: np.ndarray, rounds: int) -> Results:
    from infini_gram.engine import InfiniGramEngine
    from tokengrams import MemmapIndex

    def open_all() -> tuple[Index, Any, Any]:
        no_prefetch = {"ds_prefetch_depth": 0, "sa_prefetch_depth": 0, "od_prefetch_depth": 0}
        return (
            Index(root / OURS),
            MemmapIndex(str(root / "tokengrams" / "tokens"), str(root / "tokengrams" / "table")),
            InfiniGramEngine(str(root / "infini-gram"), 0, **no_prefetch),
        )

    ours, tokengrams, infini = open_all()
    judge = Index(root / OURS)

    def calls_of(number: int) -> dict[str, dict[str, Any]]:
        contexts, phrases = data.queries(documents, number)
        # tokengrams has no back-off, so it is handed the match.
        matches = [ids[len(ids) - judge.next(ids).length :] for ids in contexts]
        lasts = [ids[-1:] for ids in contexts]
        counters = {"tokengrams": tokengrams.count, "infini-gram": infini.count}
        theirs = {
            "next, longest match": {
                "tokengrams": each(tokengrams.count_next, matches),
                "infini-gram": each(infini.infgram_ntd, contexts),
            },
            "next, bigram": {
                "tokengrams": each(tokengrams.count_next, lasts),
                "infini-gram": each(infini.ntd, lasts),
            },
            "count, batch": {name: each(count, phrases) for name, count in counters.items()},
            "count, single": {name: each(count, singly(phrases)) for name, count in counters.items()},
        }
        calls = {
            task: {OURS: call, **theirs.get(task, {})}
            for task, call in our_queries(ours, contexts, phrases).items()
        }
        new = open_all()
        calls["next, just opened"] = {
            OURS: each(cold(new[0], new[0].next), contexts),
            "tokengrams": each(new[1].count_next, matches),
        }
        return calls

    results = time_queries(calls_of, rounds)
    contexts, phrases = data.queries(documents, 0)
    counts = ours.count_batch(phrases).tolist()
    assert (
        counts
        == [tokengrams.count(ids) for ids in phrases]
        == [infini.count(ids)["count"] for ids in phrases]
    )
    for ids in contexts:
        found = ours.next(ids)
        theirs = np.array(tokengrams.count_next(ids[len(ids) - found.length :])[:SEPARATOR])
        assert found.total == theirs.sum() and (theirs[found.tokens] == found.counts).all()
    return results


def bytes_in(folder: Path) -> int:
    """Only our index holds a copy of the tokenizer, which does not grow with the corpus."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "tokenizer.json")
    return sum(file.stat().st_size for file in files)


def cell(times: Times, name: str) -> str:
    """The median and, in all but the first column, the time over that column's, with a 95% interval."""
    if name not in times:
        return "-"
    median, first = statistics.median(times[name]), next(iter(times))
    text = f"{median:.3f} s" if min(times[first]) > 0.02 else f"{median * 1e6:.1f} µs"
    if name == first:
        return text
    ratio = Ratio.of(np.divide(times[name], times[first]).tolist())
    interval = "one run" if ratio.low is None else f"{ratio.low:.2f} to {ratio.high:.2f}"
    return f"{text}, {ratio.value:.2f}x ({interval})"


def show(title: str, results: Results, *more_rows: list[str]) -> None:
    names = list(dict.fromkeys(chain(*results.values())))
    rows = [[task, *(cell(times, name) for name in names)] for task, times in results.items()]
    print("\n" + table([[title, *names], *rows, *more_rows]), flush=True)


def peers(data: Data, root: Path, millions: int, rounds: int) -> Results:
    """Building from ids, queries and size, beside the peers."""
    documents = data.corpus(millions)
    builders = {OURS: partial(build_ours, tokenizer=data.tokenizer), **PEERS}
    for name, build in builders.items():  # so that no import is timed
        build(documents[:100], root / name)
    builders = {name: partial(build, documents) for name, build in builders.items()}
    results = {"build": time_builds(builders, root, rounds if millions <= 10 else 3)}
    results |= queries_beside_peers(data, root, documents, rounds)
    sizes = [f"{bytes_in(root / name) / documents.size:.2f}" for name in builders]
    show(f"{millions}M tokens", results, ["bytes a token", *sizes])
    print(f"distinct: {distinct_shares(documents.ravel())}")
    return results


def shards(data: Data, root: Path, millions: int, rounds: int) -> Results:
    """Query time against the number of shards, for one corpus."""
    documents, indexes = data.corpus(millions), {}
    for count in (1, 4, 16, 64, 256):
        shard_tokens = -(-len(documents) // count) * (DOCUMENT_TOKENS + 1)
        index = build_ours(documents, root / str(count), data.tokenizer, shard_tokens)
        indexes[f"{index.num_shards} shards"] = index

    def calls_of(number: int) -> dict[str, dict[str, Any]]:
        by_name = {
            name: our_queries(index, *data.queries(documents, number)) for name, index in indexes.items()
        }
        return {task: {name: by_name[name][task] for name in by_name} for task in by_name["1 shards"]}

    results = time_queries(calls_of, rounds) | {"open": Times()}
    for number in range(rounds):
        one_round(
            results["open"], {name: partial(Index, index.path) for name, index in indexes.items()}, number
        )
    show(f"{millions}M tokens", results)
    return results


def texts(data: Data, root: Path, millions: int, rounds: int) -> Results:
    """The whole command, from text files. The peers are given ids by the same tokenizer, on every core."""
    folder, tokenizer = root / "texts", load_tokenizer(data.tokenizer)
    folder.mkdir()
    for number, part in enumerate(np.array_split(data.corpus(millions), TEXT_FILES)):
        (folder / f"{number:03}.txt").write_text("\n".join(tokenizer.decode_batch(part.tolist())), "utf-8")

    def tokenize() -> list[np.ndarray]:
        contents = [file.read_text("utf-8") for file in sorted(folder.iterdir())]
        encodings = load_tokenizer(data.tokenizer).encode_batch_fast(contents, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint16) for encoding in encodings]

    def ours(output: Path) -> None:
        run_module(OURS, "index", "build", folder, "--tokenizer", data.tokenizer, "-o", output, "--force")

    builders: dict[str, Callable[[Path], object]] = {OURS: ours}
    builders |= {name: lambda output, build=build: build(tokenize(), output) for name, build in PEERS.items()}
    builders["tokenizing alone"] = lambda _: tokenize()
    results = {"from text": time_builds(builders, root, rounds), "again, unchanged": Times()}
    for number in range(rounds):
        one_round(results["again, unchanged"], {OURS: partial(ours, root / OURS)}, number)
    show(f"{Index(root / OURS).num_tokens:,} tokens, {bytes_in(folder) / 1e6:.0f} MB", results)
    return results


@contextmanager
def reporting(step: str) -> Iterator[None]:
    """Its time and peak memory, sampled from Linux. The pages of mapped files are the system's cache."""
    peaks, done = {"RssAnon": 0, "VmRSS": 0}, threading.Event()

    def watch() -> None:
        while True:
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            peaks.update({key: max(peak, 1024 * int(status[key].split()[0])) for key, peak in peaks.items()})
            if done.wait(0.02):
                return

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    own, resident = (f"{peak / 1e9:.2f} GB" for peak in peaks.values())
    print(f"{step}: {seconds:.3f} s; peak memory {own}, or {resident} with mapped files", flush=True)


def scale(data: Data, root: Path, millions: int, rounds: int) -> Results:
    """Time and memory for a corpus that is never in memory as a whole. Making its ids counts as building."""
    with reporting("build"):
        build_ours(chain.from_iterable(map(data.million, range(millions))), root / OURS, data.tokenizer)
    with reporting("open"):
        index = Index(root / OURS)
    with reporting("choose 10M tokens, as --corpus-size does"):
        stretches(index, choose_passages(index, 10 * MILLION))
    index, seen = Index(index.path), data.million(millions - 1)

    def calls_of(number: int) -> dict[str, dict[str, Any]]:
        return {task: {OURS: call} for task, call in our_queries(index, *data.queries(seen, number)).items()}

    with reporting("all the queries"):
        results = time_queries(calls_of, rounds)
    size = bytes_in(index.path) / index.num_tokens
    show(f"{millions}M tokens, {index.num_shards} shards", results, ["bytes a token", f"{size:.2f}"])
    return results


def main() -> None:
    parts = {part.__name__: part for part in (peers, shards, texts, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, help=" ".join(f"{k}: {v.__doc__}" for k, v in parts.items()))
    parser.add_argument("data", type=Path, help="the folder with GSM8K and WikiText-2")
    parser.add_argument("--millions", type=int, nargs="+", default=[10], help="corpus sizes, in tokens")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="under 65,535 ids")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--json", type=Path, help="write every round's times here")
    args = parser.parse_args()

    data = Data.read(args.data, find_tokenizer(args.tokenizer))
    libraries = ["numpy", *(PEERS if args.part in ("peers", "texts") else ())]
    print(
        f"{platform.machine()}, {cores()} cores;", ", ".join(f"{name} {version(name)}" for name in libraries)
    )
    print("A ratio above 1 means slower than the first column.")
    everything = {}
    for millions in args.millions:
        with tempfile.TemporaryDirectory() as scratch:
            everything[millions] = parts[args.part](data, Path(scratch), millions, args.rounds)
    if args.json:
        args.json.write_text(json.dumps(everything))


if __name__ == "__main__":
    main()
