"""The time and memory of `transform` on large models, beside a plain copy.

    python benchmarks/size.py MODEL SCRATCH

MODEL is a folder with external weights. It gets one more tensor, of the size to test. Linux only.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder.files import ModelFiles

CASES = [(3, False), (30, True)]  # GB, and whether the file is sparse
ROUNDS = 3

_TRANSFORM = """
import re, sys, ngm_onnx.cli
assert ngm_onnx.cli.main(["transform", sys.argv[1], "-o", sys.argv[2]]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""


def enlarge(folder: Path, size: int, sparse: bool) -> None:
    files = ModelFiles.find(folder)
    model = files.load()
    tensor = ir.ExternalTensor("large.data", 0, size, ir.DataType.UINT8, shape=ir.Shape([size]), name="large")
    model.graph.register_initializer(ir.val("large", const_value=tensor))
    ir.save(model, files.graph)
    with files.graph.with_name("large.data").open("wb") as file:
        block = np.random.default_rng(0).bytes(10**8)
        for _ in range(0 if sparse else size // len(block)):
            file.write(block)
        file.truncate(size)


def main(model: Path, scratch: Path) -> None:
    scratch.mkdir()
    source, target = scratch / "source", scratch / "target"
    commands = {
        "cp": ["cp", "-r", source, target],
        "transform": [sys.executable, "-c", _TRANSFORM, source, target],
    }
    for gigabytes, sparse in CASES:
        enlarge(Path(shutil.copytree(model, source)), gigabytes * 10**9, sparse)
        seconds: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(ROUNDS):
            for name, command in commands.items():
                started = time.perf_counter()
                output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
                seconds[name].append(time.perf_counter() - started)
                shutil.rmtree(target)
        times = (f"{median(s):.1f} s ({min(s):.1f} to {max(s):.1f})" for s in seconds.values())
        peak = f"{int(output.split()[-1]) * 1024 / 1e6:.0f} MB"
        print(f"{gigabytes} GB{', sparse' * sparse}", *times, peak, sep=" | ")
        shutil.rmtree(source)
    scratch.rmdir()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
