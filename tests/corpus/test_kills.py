"""Real processes, killed at every step or racing each other."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from ngm_onnx import Index, NgmError, add_to_index, build_index, remove_from_index
from ngm_onnx.corpus import index as index_module
from ngm_onnx.corpus import layout
from tests.corpus.contents import documents_in, files_in

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}

# It imports once. Then for each line it forks a child, which is killed before so many changes to the disk.
KILLER = """
import itertools, os, signal, sys
import pathspec, tokenizers, tqdm
from ngm_onnx import add_to_index, build_index, remove_from_index

def die_at(step, steps=itertools.count()):
    def hook(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

sys.dont_write_bytecode = True
for line in sys.stdin:
    step, call = line.split(" ", 1)
    if not os.fork():
        die_at(int(step))
        eval(call)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture
def killed(notes):
    """Makes a call, and says whether it was killed or came to its end first."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", KILLER], env=ENVIRONMENT, **pipes) as killer:

        def killed(call, step):
            print(step, call, file=killer.stdin, flush=True)
            return {0: False, -signal.SIGKILL: True}[int(killer.stdout.readline())]

        yield killed


def state():
    return (documents_in("index"), Index("index").vocab_size) if Path("index").exists() else None


@pytest.mark.parametrize(
    ("start", "call"),
    [
        (
            None,
            "build_index(['notes/00.txt', 'notes/01.txt'], 'words 100', 'index', force=True, shard_tokens=9)",
        ),
        ("new", "build_index('notes/02.txt', 'words 20', 'index', force=True)"),
        ("new", "remove_from_index('index', 'notes/01.txt')"),
        ("format 1", "add_to_index('index', 'notes/01.txt')"),
    ],
)
def test_a_kill_at_any_step_leaves_the_old_index_or_the_new(killed, notes, word_tokenizer, start, call):
    def reset():
        shutil.rmtree("index", ignore_errors=True)
        if start == "new":
            build_index([notes / "00.txt", notes / "01.txt"], "words 100", "index")
        elif start:
            shutil.copytree(ROOT / "tests/format1/index", "index")

    def make_the_call():
        eval(call, {each.__name__: each for each in (build_index, add_to_index, remove_from_index)})

    word_tokenizer(20)
    reset()
    old = state()
    make_the_call()
    new, finished, outcomes = state(), files_in("index"), []
    for step in itertools.count():
        reset()
        if not killed(call, step):
            break
        outcomes.append([old, new].index(state()))
        with suppress(NgmError):  # a removal that took effect finds no such name, and still tidies up
            make_the_call()
        assert files_in("index") == finished
        assert not any(Path().glob(".index*/index"))
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_a_killed_build_goes_on_from_its_finished_shards(killed, notes, tokenized):
    assert killed("build_index('notes', 'words 100', 'index', shard_tokens=100)", 18)
    finished = len(layout.shard_files(Path(".index.building/index")))
    assert finished >= 2 and not Path("index").exists()
    resumed = build_index(notes, "words 100", "index", shard_tokens=100)
    assert len(tokenized) <= 24 - 2 * finished
    assert documents_in(resumed) == documents_in(build_index(notes, "words 100", "fresh"))
    assert not Path(".index.building").exists()


def test_writers_at_once_lose_nothing_and_need_no_main_guard(build, notes):
    build(paths=notes / "00.txt")
    Path("script.py").write_text(
        "import sys, ngm_onnx\n"
        "ngm_onnx.build_index('notes', 'words 100', 'shared', shard_tokens=40, force=True)\n"
        "for number in range(int(sys.argv[1]), 24, 2):\n"
        "    ngm_onnx.add_to_index('index', f'notes/{number:02}.txt')\n"
    )
    writers = [subprocess.Popen([sys.executable, "script.py", first], env=ENVIRONMENT) for first in "12"]
    while any(writer.poll() is None for writer in writers):
        index = Index("index")
        assert index.next([]).total == 30 * index.num_documents
        with suppress(subprocess.TimeoutExpired):
            writers[0].wait(0.02)
    assert [writer.returncode for writer in writers] == [0, 0]
    assert sorted(documents_in("index")) == documents_in("shared") == documents_in(build("fresh"))


def test_of_first_builds_at_once_only_one_wins(notes):
    def attempt(number):
        with suppress(NgmError):
            return documents_in(build_index(notes / f"{number:02}.txt", "words 100", "index"))

    with ThreadPoolExecutor(4) as pool:
        assert [*filter(None, pool.map(attempt, range(4)))] == [documents_in("index")]


def test_a_reader_that_a_writer_overtakes_opens_the_new_index(build, monkeypatch):
    build()
    map_files = index_module.map_files

    def overtaken(*args):
        monkeypatch.setattr(index_module, "map_files", map_files)
        remove_from_index("index", "notes/00.txt")
        return map_files(*args)

    monkeypatch.setattr(index_module, "map_files", overtaken)
    assert Index("index").num_documents == 23
