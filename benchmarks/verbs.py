"""How long each verb takes, from the command line and from Python, on a small input and a tenfold one.

    python benchmarks/verbs.py DATA MODEL WHISPER MANIFEST [VERB...]

MODEL and WHISPER have no memory, and MANIFEST lists 120 clips or more. Each time is one run.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from domains import write
from gsm8k import write_task
from workloads import records

import ngm_onnx as ngm
from ngm_onnx.measure.clips import read_manifest

VERBS: dict[str, tuple[str, Callable[[int], object]]] = {
    "inspect": ("inspect with-corpus", lambda _: ngm.inspect("with-corpus")),
    "inspect --text": ("inspect with-ngm --text page.txt", lambda _: ngm.alignment("with-ngm", "page.txt")),
    "transform --corpus": (
        "transform model --corpus corpus.jsonl -o out",
        lambda _: ngm.transform("model", "out", corpus="corpus.jsonl"),
    ),
    "transform --neighbours": (
        "transform model --corpus page.txt --neighbours -o out",
        lambda _: ngm.transform("model", "out", corpus="page.txt", neighbours=True),
    ),
    "transform --terms": (
        "transform whisper --terms terms.txt -o out",
        lambda _: ngm.transform("whisper", "out", terms="terms.txt"),
    ),
    "verify": ("verify with-corpus --runtimes cpu", lambda _: ngm.verify("with-corpus", runtimes=["cpu"])),
    "generate": (
        "generate with-corpus 'Once upon a time' --raw --max-new-tokens {size}0",
        lambda size: ngm.generate("with-corpus", "Once upon a time", raw=True, max_new_tokens=10 * size),
    ),
    "generate --sources": (
        "generate with-corpus 'How many' --raw --sources --max-new-tokens {size}0",
        lambda size: ngm.generate(
            "with-corpus", "How many", raw=True, sources=True, max_new_tokens=10 * size
        ),
    ),
    "generate, a sound": ("generate hearing sound.wav", lambda _: ngm.generate("hearing", "sound.wav")),
    "eval --text": ("eval with-corpus --text page.txt", lambda _: ngm.evaluate("with-corpus", "page.txt")),
    "eval --tasks": (
        "eval with-ngm --tasks task/gsm8k.yaml --limit {size} --max-new-tokens 16",
        lambda size: ngm.evaluate_tasks("with-ngm", ["task/gsm8k.yaml"], limit=size, max_new_tokens=16),
    ),
    "eval --audio": (
        "eval hearing --audio clips.jsonl",
        lambda _: ngm.evaluate_speech("hearing", "clips.jsonl"),
    ),
    "tune": (
        "tune model --text corpus.jsonl --budget {size}000 -o out",
        lambda size: ngm.tune("model", "corpus.jsonl", budget=1000 * size),
    ),
    "tune --corpus": (
        "tune model --corpus index --no-ngm --budget {size}000 -o out",
        lambda size: ngm.tune("model", corpus="index", ngm=False, budget=1000 * size),
    ),
    "tune --audio": (
        "tune whisper --corpus index.txt --audio more-clips.jsonl -o out",
        lambda _: ngm.tune_speech("whisper", "more-clips.jsonl", corpus="index.txt"),
    ),
    "bench": (
        "bench with-ngm --lengths {size}00 --batches 1 --phases decode --seconds 1 --loads 1",
        lambda size: ngm.bench(
            "with-ngm", lengths=[100 * size], batches=[1], phases=["decode"], seconds=1, loads=1
        ),
    ),
    "index build": (
        "index build corpus.jsonl --tokenizer model -o out",
        lambda _: ngm.build_index("corpus.jsonl", "model", "out"),
    ),
    "index answers": (
        "index answers with-ngm prompts.jsonl --max-new-tokens 32 -o out",
        lambda _: ngm.index_answers("with-ngm", "prompts.jsonl", "out", max_new_tokens=32),
    ),
    "index add": ("index add copy page.txt", lambda _: ngm.add_to_index("copy", "page.txt")),
    "index remove": (
        "index remove copy corpus.jsonl:1",
        lambda _: ngm.remove_from_index("copy", ["corpus.jsonl:1"]),
    ),
    "index list": ("index list index", lambda _: ngm.Index("index").documents()),
    "index count": ("index count index ' per day'", lambda _: ngm.Index("index").count(" per day")),
    "index next": ("index next index 'How many'", lambda _: ngm.Index("index").next("How many")),
    "index search": ("index search index ' per day'", lambda _: ngm.Index("index").search(" per day")),
    "index generate": ("index generate index The", lambda _: ngm.Index("index").generate("The")),
}
"""Each as a command and as a call, which get a `size`, in a folder that `prepare` has filled."""
SIZES = (2, 20)


def prepare(data: Path, model: Path, whisper: Path, manifest: Path, size: int) -> None:
    problems, clips = records(data / "gsm8k-train.jsonl"), read_manifest(manifest)
    wiki = (data / "wikitext2-test.txt").read_text(encoding="utf-8")
    Path("model").symlink_to(model)
    Path("whisper").symlink_to(whisper)
    write(Path("corpus.jsonl"), [f"{each['question']}\n{each['answer']}" for each in problems[: 350 * size]])
    write(Path("prompts.jsonl"), [each["question"] for each in problems[: 2 * size]])
    Path("page.txt").write_text(wiki[: 1000 * size], encoding="utf-8")
    Path("index.txt").write_text(wiki[: 20_000 * size], encoding="utf-8")
    words = sorted({word for word in wiki.split() if word.isalpha()}, key=lambda word: (-len(word), word))
    Path("terms.txt").write_text("\n".join(words[: 500 * size]), encoding="utf-8")
    for name, count in (("clips.jsonl", size), ("more-clips.jsonl", 6 * size)):
        lines = (json.dumps({"audio": str(audio), "text": text}) for audio, text in clips[:count])
        Path(name).write_text("\n".join(lines), encoding="utf-8")
    sounds = [soundfile.read(audio) for audio, _ in clips[:size]]
    soundfile.write("sound.wav", np.concatenate([samples for samples, _ in sounds]), sounds[0][1])
    write_task(data, Path("task"))
    ngm.build_index("corpus.jsonl", "model", "index")
    ngm.transform("model", "with-ngm")
    ngm.transform("model", "with-corpus", corpus="index")
    ngm.transform("whisper", "hearing", terms="terms.txt")


def seconds(work: Callable[[], object]) -> str:
    subprocess.run(["rm", "-rf", "out", "copy"], check=True)
    shutil.copytree("index", "copy")
    started = time.perf_counter()
    try:
        work()
    except (ngm.NgmError, subprocess.CalledProcessError) as error:
        return f"refused: {getattr(error, 'stderr', error)}"
    return f"{time.perf_counter() - started:.2f}"


def main(inputs: list[Path], names: list[str], scratch: Path) -> None:
    for size in SIZES:
        (scratch / str(size)).mkdir()
        os.chdir(scratch / str(size))
        prepare(*inputs, size)
    print("| Verb | Small: command line | Python | Tenfold: command line | Python |")
    for name in names or VERBS:
        (command, call), cells = VERBS[name], []
        for size in SIZES:
            os.chdir(scratch / str(size))
            words = [sys.executable, "-m", "ngm_onnx", *shlex.split(command.format(size=size))]
            cells += [seconds(partial(subprocess.run, words, check=True, capture_output=True, text=True))]
            cells += [seconds(partial(call, size))]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main([Path(path).resolve() for path in sys.argv[1:5]], sys.argv[5:], Path(folder))
