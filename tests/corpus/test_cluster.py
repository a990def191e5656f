"""A real Dask cluster on loopback: a scheduler, and two workers that are processes of their own."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

from ngm_onnx import NgmError, add_to_index
from ngm_onnx.cli import main
from ngm_onnx.corpus import workers
from tests.corpus.contents import files_in

# The first worker to reach its second shard is killed, with that shard written and not yet in place.
WORKER = """
import asyncio, itertools, os, signal, sys
from distributed import Worker

def die_once(event, args, shards=itertools.count(1)):
    if event == "os.rename" and str(args[1]).endswith(".shard") and next(shards) == 2:
        try:
            os.mkdir("killed")
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

async def work():
    async with Worker(sys.argv[1], nthreads=1, host="127.0.0.1", local_directory=".") as worker:
        await worker.finished()

sys.addaudithook(die_once)
asyncio.run(work())
"""


@pytest.fixture
def cluster(tmp_path):
    """Its address and its workers, whose current folder is not ours."""
    (elsewhere := tmp_path / "elsewhere").mkdir()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, processes=False, **options) as scheduler:
        command = [sys.executable, "-c", WORKER, scheduler.scheduler_address]
        processes = [subprocess.Popen(command, cwd=elsewhere, env=environment) for _ in range(2)]
        try:
            with Client(scheduler) as client:
                client.wait_for_workers(2, timeout=120)
            yield scheduler.scheduler_address, processes
        finally:
            for process in processes:
                process.kill()
                process.wait()


def test_a_cluster_that_loses_a_worker_builds_the_same_bytes(cluster, build, notes, tokenized, capsys):
    address, processes = cluster
    (notes / "picture.png").write_bytes(b"\0")
    command = f"index build notes -o far --shard-tokens 40 --cluster {address} --json --tokenizer"
    assert main([*command.split(), "words 100"]) == 0
    assert '"skipped": ["notes/picture.png is binary' in capsys.readouterr().out
    assert not tokenized
    assert {process.poll() for process in processes} == {None, -signal.SIGKILL}
    build("near", shard_tokens=40)
    assert files_in("far") == files_in("near")

    Path("bad.jsonl").write_text("{")
    with pytest.raises(NgmError, match=r"bad\.jsonl, line 1"):
        add_to_index("far", "bad.jsonl", cluster=address)
    assert add_to_index("far", notes / "03.txt", cluster=address)[1:] == (1, 1)


def test_a_cluster_that_is_not_there_is_refused(build, monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(NgmError, match="cannot reach a Dask scheduler"):
            build(cluster=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(NgmError, match="'cluster' extra"):
        build(cluster="tcp://127.0.0.1:0")
    assert not list(Path().glob("*index*"))
