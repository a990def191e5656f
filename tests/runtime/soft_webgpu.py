"""ONNX Runtime's real WebGPU kernels on Mesa's software driver, in a process of their own."""

import ctypes
import json
import os
import shutil
import subprocess
import tempfile
from functools import cache

import pytest

from tests.hosts import apps
from tests.worker import Worker
from tests.zoo.cache import CACHE, built_once

FOLDER = CACHE / "lavapipe"


def _install(folder):
    packages = ["mesa-lavapipe", "libvulkan-loader"]
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", folder / "env", "-c", "conda-forge", *packages], check=True
    )
    driver = {"library_path": "./env/lib/libvulkan_lvp.so", "api_version": "1.3.0"}
    (folder / "icd.json").write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))


def enter():
    os.environ.update(ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER="1", VK_ICD_FILENAMES=str(FOLDER / "icd.json"))
    os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
    ctypes.CDLL(FOLDER / "env/lib/libvulkan.so.1", ctypes.RTLD_GLOBAL)


@cache
def worker(name="onnxruntime"):
    """One process for each name: GenAI and ONNX Runtime cannot both register the provider."""
    if not FOLDER.exists() and not shutil.which("micromamba"):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("WebGPU's software driver comes from conda-forge: put micromamba on PATH, and run again")
    built_once(FOLDER, _install)
    return Worker(prelude="from tests.runtime.soft_webgpu import enter; enter()")


def placement(path, **settings):
    """For the base and the model in a plain session: the copy nodes, and the operators on the host."""
    import onnx_ir as ir
    import onnxruntime as ort

    from ngm_onnx.decoder.hooks import remove_memory
    from ngm_onnx.runtime.providers import _webgpu_devices

    found = []
    for edit in (remove_memory, id):
        edit(model := ir.load(path))
        ir.external_data.load_to_model(model)
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_provider_for_devices(_webgpu_devices(), settings)
        with tempfile.TemporaryDirectory() as scratch:
            options.optimized_model_filepath = f"{scratch}/placed.onnx"
            session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
            placed = ir.load(options.optimized_model_filepath).graph.all_nodes()
        parts = [p for p in session.get_provider_graph_assignment_info() if p.ep_name.startswith("CPU")]
        on_host = sorted(node.op_type for part in parts for node in part.get_nodes())
        found.append((sum(node.op_type.startswith("Memcpy") for node in placed), on_host))
    return found


def steps(path, ids, sizes):
    """The logits, with each step of 4 taken once in vain before. Also how many steps were replays."""
    import numpy as np

    from ngm_onnx import Runner

    runner, logits = Runner(path, "webgpu"), []
    decoding = runner.start(len(ids) + 4)
    for size in sizes:
        start = decoding.length
        if size == 4:
            decoding.step(np.array([ids[:4]]))
            decoding.rewind(start)
        logits.append(decoding.step(np.array([ids[start : start + size]]))[0])
    return np.concatenate(logits), len(decoding._replays)


@cache
def _genai():
    import onnxruntime_ep_webgpu
    import onnxruntime_genai as og

    og.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    return og


def genai_chats(folder, scripts):
    """Each script on a generator of its own, with the provider and options that the folder names."""
    og = _genai()
    model, seen = og.Model(str(folder)), []
    assert model.device_type == "WebGPU"
    for script in scripts:
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(max_length=96, do_sample=False)
        seen += apps.play(og.Generator(model, parameters), script)
    return seen
