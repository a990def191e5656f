"""A headless Chromium with WebGPU in software, and a loopback server that is all that it can reach."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from tests.zoo.cache import browser_modules, node_modules

HERE = Path(__file__).parent


class PageError(Exception):
    """A page threw, gave no answer, or gave the GPU work that it rejected."""


@dataclass
class Visit:
    output: list | str  # what the page's `run` returned or, with no request, the text of its <output>
    fetched: list[str]
    dispatches: int  # compute shaders run, as counted at the browser's own WebGPU interface

    @property
    def wasm(self):
        """The name of the one build of ONNX Runtime that the page loaded."""
        (name,) = {Path(url).name for url in self.fetched if url.endswith(".wasm")}
        return name


@dataclass
class Browser:
    site: Path  # the folder that is served
    origin: str
    driver: subprocess.Popen

    def address(self, path):
        return f"/{path.relative_to(self.site)}"

    def visit(self, page, **request):
        print(json.dumps([self.origin + page, request or None]), file=self.driver.stdin, flush=True)
        report = json.loads(self.driver.stdout.readline())
        if "error" in report:
            raise PageError(report["error"])
        return Visit(**report)


class _Isolated(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def launch(chromium, site):
    """Serves `site`, with transformers.js in /node_modules and onnxruntime-web in /release/node_modules."""
    (site / "release").mkdir()
    (site / "release/node_modules").symlink_to(browser_modules())
    (site / "node_modules").symlink_to(node_modules())
    for page in HERE.glob("*.html"):
        shutil.copy(page, site)
    command = ["node", shutil.copy(HERE / "chromium.mjs", site / "release"), chromium]
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(_Isolated, directory=site)) as server,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver,
    ):
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield Browser(site, f"http://127.0.0.1:{server.server_port}", driver)
        finally:
            server.shutdown()
