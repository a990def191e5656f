"""Peak memory, which takes a process of its own for each measurement."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

from ngm_onnx.measure.bench.work import Case, Side, Work


def peak_bytes(side: Side, case: Case) -> int | None:
    """To load a model and run one case: resident memory, or on CUDA the GPU's. None if it can't be told."""
    command = [sys.executable, "-m", __name__]
    child = subprocess.run(command, input=pickle.dumps((side, case)), capture_output=True)
    return int(child.stdout) if child.returncode == 0 else None


def _measure(side: Side, case: Case) -> int:
    before = _used_on_gpu() if side.device == "cuda" else 0
    work = Work(side.load(), case)
    work.prepare()
    work()
    if side.device == "cuda":
        return _used_on_gpu() - before  # ONNX Runtime keeps all that it has allocated
    if sys.platform == "linux":  # where getrusage would start from the parent's peak
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts bytes


def _used_on_gpu() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) * 2**20


if __name__ == "__main__":
    print(_measure(*pickle.load(sys.stdin.buffer)))
