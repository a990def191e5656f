"""onnxruntime-genai's model builder, started once in its own environment and kept for further models."""

import atexit
import json
import subprocess
import tempfile
from functools import cache

from tests import zoo
from tests.zoo.cache import builder_python

_SERVE = """
import contextlib, json, runpy, sys, traceback
for line in sys.stdin:
    sys.argv[1:] = json.loads(line)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
        print(json.dumps(None), flush=True)
    except Exception:
        print(json.dumps(traceback.format_exc()), flush=True)
"""


@cache
def _builder():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([builder_python(), "-c", _SERVE], text=True, **pipes)
    atexit.register(process.communicate)
    return process


def build(arch, folder, precision="fp32", provider="cpu", **options):
    with tempfile.TemporaryDirectory() as scratch:
        arguments = ["-i", zoo.checkpoint(arch), "-o", folder, "-p", precision, "-e", provider, "-c", scratch]
        arguments += ["--extra_options", "hf_token=false", *(f"{k}={v}" for k, v in options.items())]
        print(json.dumps(list(map(str, arguments))), file=_builder().stdin, flush=True)
        if error := json.loads(_builder().stdout.readline() or '"it ended"'):
            raise RuntimeError(f"GenAI's builder failed: {error}")
