"""What `transform` reads and writes: sources stay, outputs are whole, weights are copied as files."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ngm_onnx
from ngm_onnx import NgmError
from ngm_onnx.decoder.memory import Memory
from tests.driver import Driver
from tests.parity import IDS, NGM, assert_parity, expected


def hashes(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def assert_works(graph):
    assert_parity(Driver(graph).logits([IDS])[0], expected("llama", IDS))


def relocate_weights(graph, location):
    model = onnx.load(graph, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = str(location)
    graph.write_bytes(model.SerializeToString())


@pytest.fixture
def source(zoo, tmp_path):
    """A graph with external weights, in a folder whose name needs quoting."""
    return zoo.copy("llama", "genai-fp32", tmp_path / "modèle 模型")


def test_the_default_output_lies_beside_the_input(source):
    assert (
        ngm_onnx.transform(source.parent, **NGM).model
        == source.parent.with_name("modèle 模型-ngm") / source.name
    )
    done = ngm_onnx.transform(source, **NGM)
    assert done.model == source.with_name("model-ngm") / source.name
    assert_works(done.model)
    assert {"genai_config.json", "tokenizer.json"} <= {path.name for path in done.folder.iterdir()}


def test_a_second_run_changes_neither_the_source_nor_the_result(source, tmp_path):
    before = hashes(source.parent)
    first = hashes(ngm_onnx.transform(source, tmp_path / "out").folder)
    assert hashes(ngm_onnx.transform(source, tmp_path / "out", force=True).folder) == first
    assert hashes(source.parent) == before
    assert all(path.stat().st_nlink == 1 for path in (tmp_path / "out").iterdir())


def test_only_force_replaces_and_only_our_own_output(source, tmp_path):
    ours, theirs = ngm_onnx.transform(source, tmp_path / "ours").folder, tmp_path / "theirs"
    shutil.copytree(source.parent, theirs)
    inner = shutil.copytree(source.parent, ours / "inner")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(source.parent)
    before = hashes(tmp_path)
    for model, output, force, reason in [
        (source, ours, False, "use --force"),
        (source, theirs, True, "even --force leaves it"),
        (source, tmp_path / "file", True, "even --force leaves it"),
        (source, source.parent, True, "holds the source"),
        (source, tmp_path / "link", True, "holds the source"),
        (source, tmp_path, True, "holds the source"),
        (inner, ours, True, "holds the source"),
    ]:
        with pytest.raises(NgmError, match=reason):
            ngm_onnx.transform(model, output, force=force)
    assert hashes(tmp_path) == before


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_leaves_the_old_output_whole(source, tmp_path, stop):
    before = hashes(ngm_onnx.transform(source, tmp_path / "out").folder)
    code = f"""
import os, signal, sys, onnx_ir, ngm_onnx.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
onnx_ir.save = lambda *_, **__: os.kill(os.getpid(), {int(stop)})  # once the weights are copied
sys.exit(ngm_onnx.cli.main(["transform", sys.argv[1], "-o", sys.argv[2], "--force", "--scale", "2"]))"""
    run = python(code, source, tmp_path / "out")
    assert hashes(tmp_path / "out") == before
    left = list(tmp_path.glob(".out*"))
    if stop != signal.SIGKILL:
        assert (run.returncode, run.stderr, left) == (130, "interrupted\n", [])
        return
    assert run.returncode == -stop
    os.utime(left[0], (0, 0))
    ngm_onnx.transform(source, tmp_path / "out", force=True)
    assert not left[0].exists()


def test_a_disk_that_fills_leaves_nothing(source, tmp_path):
    code = """
import resource, sys, ngm_onnx.cli, ngm_onnx.pipeline.transform
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
sys.exit(ngm_onnx.cli.main(["transform", sys.argv[1], "-o", sys.argv[2]]))"""
    run = python(code, source, tmp_path / "out")
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "cannot write" in run.stderr
    assert list(tmp_path.iterdir()) == [source.parent]


def test_disk_space_is_checked_first(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(NgmError, match="not enough disk space"):
        ngm_onnx.transform(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source.parent]


def test_three_gigabytes_of_weights_are_never_loaded_and_no_runtime_is(source, tmp_path):
    size, model = 3 * 2**30, ir.load(source)
    weights = ir.ExternalTensor("big.data", 0, size, ir.DataType.UINT8, shape=ir.Shape([size]), name="big")
    model.graph.register_initializer(ir.val("big", const_value=weights))
    ir.save(model, source)
    with source.with_name("big.data").open("wb") as file:
        file.seek(size - 3)
        file.write(b"end")
    code = """
import re, sys, ngm_onnx
ngm_onnx.transform(*sys.argv[1:])
assert not {"torch", "onnxruntime", "transformers", "tokenizers"} & sys.modules.keys()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    run = python(code, source, tmp_path / "out")
    assert int(run.stdout) < 300_000, run.stderr
    with (tmp_path / "out" / "big.data").open("rb") as file:
        file.seek(size - 4)
        assert file.read() == b"\0end"


def test_a_hub_cache_becomes_a_folder_that_can_be_moved(source, tmp_path):
    blobs, snapshot = tmp_path / "hub/blobs", tmp_path / "hub/snapshots/abc"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, path in enumerate(source.parent.iterdir()):
        shutil.copy(path, blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    moved = ngm_onnx.transform(snapshot, tmp_path / "out", **NGM).folder.rename(tmp_path / "moved")
    base = ngm_onnx.Runner(snapshot).start(len(IDS)).step(np.array([IDS]))
    np.testing.assert_allclose(base[0], expected("llama", IDS)[1], atol=5e-4)
    shutil.rmtree(blobs)
    assert_works(moved / source.name)


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked config"])
def test_a_path_that_leaves_the_folder_is_refused(source, tmp_path, way):
    data = source.with_name("model.onnx.data")
    outside = shutil.copy(data, tmp_path / "outside")
    if "link" in way:
        link = data if way == "link" else source.with_name("vocab.txt")
        link.unlink(missing_ok=True)
        link.symlink_to(outside)
    else:
        relocate_weights(source, outside if way == "absolute" else "../outside")
    with pytest.raises(NgmError, match="leaves the model's folder"):
        ngm_onnx.transform(source, tmp_path / "out")


def test_chunks_keep_their_names(zoo, tmp_path):
    graph = zoo.model("llama", "transformers-js")
    done = ngm_onnx.transform(graph.parents[1], tmp_path / "out")
    chunks = {name: digest for name, digest in hashes(graph.parent).items() if "model.onnx_data" in name.name}
    assert len(chunks) >= 2
    assert chunks.items() <= hashes(done.model.parent).items()


def test_unrelated_neighbours_are_not_copied(zoo, tmp_path):
    for name in ("diary.txt", "config.json", "README.md"):
        (tmp_path / name).write_text('{"api_key": "private"}')
    done = ngm_onnx.transform(shutil.copy(zoo.model("llama"), tmp_path / "lm.onnx"), **NGM)
    assert sorted(path.name for path in done.folder.iterdir()) == [".ngm_onnx", "lm.onnx"]
    assert_works(done.model)


def test_own_files_in_a_model_folder_are_named_and_not_copied(source, tmp_path):
    private = ["README-private.md", "app.py", "credentials.json", "customers.model", "license_key.txt"]
    private += ["modeling_unused.py", "notice_to_staff.txt", "tokenizer_notes.txt", "vocab.xlsx"]
    public = ["LICENSE", "README.md", "tokenizer.model", "own.py", "helper.py", "words.bin"]
    for name in private + public:
        source.with_name(name).write_text("from .helper import x")
    named = {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}, "vocab_file": "words.bin"}
    source.with_name("tokenizer_config.json").write_text(json.dumps(named | {"merges_file": "../x"}))
    done = ngm_onnx.transform(source, tmp_path / "out")
    assert done.left_out == private
    assert {*public, "genai_config.json", "model.onnx.data"} <= {*done.copied}
    assert {path.name for path in done.folder.iterdir()} == {*done.copied, "model.onnx", ".ngm_onnx"}


def test_only_the_graphs_that_feed_a_decoder_come_along(zoo, tmp_path):
    source = zoo.copy("llama", "genai-embeds", tmp_path / "source")
    for name, output in (("embed.onnx", "inputs_embeds"), ("churn.onnx", "score")):
        node = ir.node("Identity", [ir.val("x", ir.DataType.FLOAT)], outputs=[ir.val(output)])
        graph = ir.Graph(node.inputs, node.outputs, nodes=[node], opset_imports={"": 18})
        ir.save(ir.Model(graph, ir_version=10), source.with_name(name))
    done = ngm_onnx.transform(source, tmp_path / "out")
    assert "embed.onnx" in done.copied and done.left_out == ["churn.onnx"]


def test_the_current_folder_and_the_recipe_are_not_replaced(source, tmp_path, monkeypatch):
    recipe = ngm_onnx.transform(source, tmp_path / "out").folder / "r.toml"
    recipe.write_text("[ngm]")
    with pytest.raises(NgmError, match="holds the source"):
        ngm_onnx.transform(source, tmp_path / "out", recipe=recipe, force=True)
    monkeypatch.chdir(tmp_path / "out")
    with pytest.raises(NgmError, match="current folder"):
        ngm_onnx.transform(source, ".", force=True)


def test_a_config_with_a_bom_and_crlf_gives_the_same_result(source, tmp_path):
    clean, config = ngm_onnx.transform(source, tmp_path / "clean"), source.with_name("genai_config.json")
    config.write_text("\n" + config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert hashes(ngm_onnx.transform(source, tmp_path / "out").folder) == hashes(clean.folder)
    assert json.loads((clean.folder / config.name).read_text())["model"]["decoder"]["num_hidden_layers"] == 5


@pytest.mark.parametrize(
    "form", ["optimum", "optimum-nocache", "optimum-merged", "genai-int4", "genai-embeds"]
)
def test_metadata_survives_and_a_memory_is_noticed_without_it(zoo, tmp_path, form):
    source = zoo.copy("llama", form, tmp_path / "source")
    model = ir.load(source)
    model.metadata_props["owner"] = "someone"
    ir.save(model, source)
    graph = ngm_onnx.transform(source, tmp_path / "out").model
    model = ir.load(graph)
    assert model.metadata_props["owner"] == "someone"
    assert Memory.of(model).ngm == {"layers": [1], "ngrams": [2, 3], "scale": 0.1, "gate": "relu"}
    assert ngm_onnx.inspect(graph).num_layers == 4

    model.metadata_props.clear()
    ir.save(model, graph)
    assert ngm_onnx.inspect(graph).has_memory
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = f"n{number}"
    ir.save(model, graph.with_name("renamed.onnx"))
    for path in (graph, graph.with_name("renamed.onnx")):
        with pytest.raises(NgmError, match="already has an n-gram memory"):
            ngm_onnx.transform(path, tmp_path / "again")
