"""llama.cpp as a side of the generation benchmark: its server, on this machine, timed by its own clock."""

import json
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sides import Run, Side

_CONTEXT_STEP = 256
_SECONDS_TO_START = 60


def peak_in(status: str) -> int:
    """The most resident bytes, mapped files included, by a process's status file."""
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    """The folder with llama-server and llama-lookup-create."""
    model: Path

    def sides(self, lookups: Sequence[Sequence[int]], corpus: list[str], scratch: Path) -> dict[str, Side]:
        """Plain; drafting so many tokens after a match of so many; and with a static cache of the corpus."""
        settings: dict[str, list[str]] = {"llama.cpp": []}
        for key, draft in lookups:
            sizes = f"--spec-ngram-simple-size-n {key} --spec-ngram-simple-size-m {draft}".split()
            settings[f"llama.cpp, lookup {key},{draft}"] = ["--spec-type", "ngram-simple", *sizes]
        if corpus:
            cache = self.static_cache(corpus, scratch)
            settings["llama.cpp, static cache"] = ["--spec-type", "ngram-cache", "-lcs", str(cache)]
        return {name: partial(self.run, options) for name, options in settings.items()}

    def run(self, options: Sequence[str], ids: list[int], most: int) -> Run:
        """In a new process, so that no earlier answer helps, after a short one to warm it."""
        with self._server(options, len(ids) + most) as (port, process):
            _complete(port, list(range(10, 18)), 2)
            reply = _complete(port, ids, most)
            peak = peak_in(Path(f"/proc/{process}/status").read_text())
        timings = reply["timings"]
        return Run(reply["tokens"], timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3, peak)

    def static_cache(self, texts: list[str], folder: Path) -> Path:
        """Its form of a draft corpus."""
        text, cache = folder / "corpus.txt", folder / "corpus.cache"
        text.write_text("\n\n".join(texts), encoding="utf-8")
        command = [self.programs / "llama-lookup-create", "-m", self.model, "-f", text, "-lcs", cache]
        subprocess.run(command, check=True, capture_output=True)
        return cache

    @contextmanager
    def _server(self, options: Sequence[str], positions: int) -> Iterator[tuple[int, int]]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        context = (positions // _CONTEXT_STEP + 1) * _CONTEXT_STEP
        settings = {"model": self.model, "port": port, "ctx-size": context}
        settings |= {"host": "127.0.0.1", "parallel": 1, "cache-ram": 0, "flash-attn": "on"}
        flags = [str(word) for name, value in settings.items() for word in (f"--{name}", value)]
        command = [self.programs / "llama-server", "--log-disable", *flags, *options]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                _wait_for(port, process)
                yield port, process.pid
            finally:
                process.kill()


def _wait_for(port: int, process: subprocess.Popen) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return _ask(port, "health")
        except OSError:
            time.sleep(0.05)
    raise SystemExit(f"llama-server did not start: {process.args}")


def _complete(port: int, ids: list[int], most: int) -> Any:
    greedy = {"samplers": ["top_k"], "top_k": 1, "temperature": 0}
    request = {"prompt": ids, "n_predict": most, "cache_prompt": False, "return_tokens": True}
    return _ask(port, "completion", request | greedy)


def _ask(port: int, path: str, request: object = None) -> Any:
    body = None if request is None else json.dumps(request).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/{path}", body) as response:
        return json.load(response)
