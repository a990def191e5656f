"""ONNX Runtime's real CUDA provider on a machine with no GPU.

The onnxruntime-gpu wheel is loaded over empty stand-ins for NVIDIA's libraries. Its own kernel registry,
placement and capture rules then apply, and its host code runs. No kernel runs, so values mean nothing.

    python -m tests.runtime.idle_cuda MODEL     the calls to CUDA in a decode step, beside the base's
"""

import ctypes
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from importlib.metadata import version

from tests.worker import Worker
from tests.zoo.cache import CACHE, built_once

COUNTERS = ("launches", "library_calls", "device_copies", "host_copies", "captures", "replays")

_COUNT = "extern long counts[6];"
_ALLOCATE = "(void **p, size_t n) { *p = aligned_alloc(256, n / 256 * 256 + 256); return 0; }"
_COPY = """(void *to, void *from, size_t n, int kind) {
    counts[kind == 3 ? 2 : 3]++; memmove(to, from, n); return 0; }"""
_BODIES = {
    "cuda(Malloc|MallocHost|HostAlloc)": _ALLOCATE,
    "cudaMemcpy(Async)?": _COPY,
    "cudaMemset(Async)?": "(void *p, int byte, size_t n) { counts[0]++; memset(p, byte, n); return 0; }",
    "(__)?cudaLaunchKernel.*": "() { counts[0]++; return 0; }",
    "cublas.*([Gg]emm.*|Matmul|geam.*)|cudnnReduceTensor": "() { counts[1]++; return 0; }",
    "cudaStreamBeginCapture": "() { counts[4]++; return 0; }",
    "cudaGraphLaunch": "() { counts[5]++; return 0; }",
    "cudaStreamEndCapture": "(void *stream, void **graph) { *graph = malloc(8); return 0; }",
    "(cudaStream|cudaEvent|cudnn)Create.*|cudaGraphInstantiate.*": "(void **p) { *p = malloc(8); return 0; }",
    "cudnnGetReduction.*Size": "(void *a, void *b, void *c, void *d, size_t *p) { *p = 0; return 0; }",
    "cudaGetDeviceCount": "(int *p) { *p = 1; return 0; }",
    "cudaGetDevice": "(int *p) { *p = 0; return 0; }",
    "cudaStreamIsCapturing": "(void *stream, int *p) { *p = 0; return 0; }",
    "cuda(Runtime|Driver)GetVersion": "(int *p) { *p = 13000; return 0; }",
    "cudaMemGetInfo": "(size_t *free, size_t *all) { *free = *all = 1ul << 36; return 0; }",
    "cudaGetError(String|Name)": '() { return (long) "idle"; }',
    "cudaDeviceGetAttribute|cudaOccupancyMaxActive.*": "(int *p) { *p = 32; return 0; }",
    # By their places in CUDA 13's cudaDeviceProp: warp size, block and grid limits, version, processors.
    "cudaGetDeviceProperties.*": """(int *p) {
        memset(p, 0, 1000); p[77] = 32; p[80] = 1024; for (int i = 81; i < 87; i++) p[i] = 65535;
        p[90] = 8; p[96] = 108; return 0; }""",
    ".*": "() { return 0; }",
}


def _install(folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*pip, f"onnxruntime-gpu=={version('onnxruntime')}"], check=True)
    provider = folder / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    needed = re.findall(r"\[(libcu.*)\]", subprocess.check_output(["readelf", "-d", provider], text=True))
    imported = subprocess.check_output(["nm", "-D", "-u", provider], text=True)
    functions = defaultdict(list)
    for name, library in re.findall(r" (_*cu\w+)@?(\S*)", imported):
        functions[library or "libcuda.so.1"].append(name)
    # cuDNN's functions are looked up by name when they are first needed.
    names = subprocess.check_output(["strings", provider], text=True)
    functions["libcudnn.so"] = sorted(set(re.findall(r"^cudnn[A-Z]\w+$", names, re.MULTILINE)))
    _compile(folder, "libcounts.so", "long counts[6];")
    for library in [*needed, "libcudnn.so"]:
        bodies = (
            f"long {name}" + next(body for pattern, body in _BODIES.items() if re.fullmatch(pattern, name))
            for name in functions[library]
        )
        _compile(folder, library, "\n".join(["#include <stdlib.h>", "#include <string.h>", _COUNT, *bodies]))


def _compile(folder, library, source):
    command = ["gcc", "-w", "-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver", "-xc", "-"]
    subprocess.run([*command, "-o", folder / library], input=source, text=True, check=True)


def _folder():
    return built_once(CACHE / f"idle-cuda-{version('onnxruntime')}", _install)


def enter():
    """Make this process use the stand-ins. It must not have imported onnxruntime yet."""
    for library in sorted(_folder().glob("lib*.so*")):
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    sys.path.insert(0, str(_folder()))
    import onnxruntime

    onnxruntime.preload_dlls = lambda: None


@cache
def worker():
    _folder()
    return Worker(prelude="from tests.runtime.idle_cuda import enter; enter()")


def counted(action):
    """The calls to CUDA that `action` makes."""
    counts = (ctypes.c_long * len(COUNTERS)).in_dll(ctypes.CDLL("libcounts.so"), "counts")
    before = list(counts)
    action()
    return {name: after - start for name, start, after in zip(COUNTERS, before, counts, strict=True)}


def placement(path):
    from benchmarks.cuda import placement

    return placement(path, "cuda")


def steps(path, sizes, without_memory=False):
    """The calls in each step."""
    import numpy as np

    from ngm_onnx import Runner
    from ngm_onnx.decoder.hooks import remove_memory

    decoding = Runner(path, "cuda", remove_memory if without_memory else None).start(sum(sizes))
    return [counted(lambda size=size: decoding.step(np.ones((1, size), int))) for size in sizes]


if __name__ == "__main__":
    enter()
    for side, without in (("base", True), ("model", False)):
        print(side, steps(sys.argv[1], [4, 1], without)[-1])
