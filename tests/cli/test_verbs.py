"""The main job through the command line, and what all verbs have in common."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ngm_onnx import errors
from ngm_onnx.cli import VERBS
from ngm_onnx.errors import NgmError, naming_extras


def test_export_transform_inspect_verify_generate(zoo, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint, folder = zoo.checkpoint("llama"), tmp_path / "exported" / "llama-ngm"
    run = cli("transform", checkpoint, "--layers", "0,3")  # PyTorch weights are exported first
    assert run.code == 0
    assert f"verify {folder}" in run.out
    assert {"config.json", "tokenizer.json", "model.onnx", "model.onnx_data"} <= {
        p.name for p in folder.iterdir()
    }
    assert str(checkpoint).encode() not in (folder / "model.onnx").read_bytes()

    found = json.loads(cli("inspect", folder, "--json").out)
    assert (found["num_layers"], found["memory"]["ngm"]["layers"]) == (4, [0, 3])
    assert "layers 0,3" in cli("inspect", folder).out
    assert (
        cli("verify", folder, "--reference", checkpoint, "--runtimes", "cpu").out.strip().endswith("PASSED")
    )

    result = json.loads(cli("generate", folder, "Hello", "--max-new-tokens", 5, "--json").out)
    assert len(result["token_ids"]) == 5
    assert min(result["prefill_seconds"], result["decode_seconds"]) > 0
    assert "use --force" in cli("export", checkpoint).err

    (mine := tmp_path / "exported/llama/mine.txt").touch()
    assert cli("transform", checkpoint, "--force").code == 0
    assert mine.exists()
    assert sorted(path.name for path in folder.parent.iterdir()) == ["llama", "llama-ngm"]


def test_export_in_fp16(zoo, cli, tmp_path):
    assert cli("export", zoo.checkpoint("llama"), "--dtype", "fp16", "-o", tmp_path / "half").code == 0
    assert json.loads(cli("inspect", tmp_path / "half", "--json").out)["embedding_dtype"] == "float16"


def test_export_never_runs_remote_code(zoo, cli, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (source / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run = cli("export", source, "-o", tmp_path / "out")
    assert (run.code, list(tmp_path.iterdir())) == (1, [source])
    assert "cannot export" in run.err


@pytest.mark.parametrize(("name", "lines"), [("model.onnx", 0), ("missing.onnx", 1)])
def test_a_closed_pipe_ends_quietly(zoo, name, lines):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ngm_onnx", "inspect", zoo.model("llama").with_name(name), "--json"]
    run = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, len(run.stderr.splitlines())) == (141, lines)


@pytest.mark.parametrize("verb", VERBS)
def test_help_gives_an_example(cli, verb):
    run = cli(verb, "--help")
    assert run.code == 0
    assert f"ngm-onnx {verb} " in run.out.partition("example")[2]


def test_help_imports_no_library():
    command = [sys.executable, "-X", "importtime", "-m", "ngm_onnx", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "ngm_onnx.cli" in imported
    assert not [name for name in ("numpy", "onnx_ir", "tqdm") if f" {name}\n" in imported]


@pytest.mark.parametrize(
    ("module", "words", "extra"),
    [("onnxruntime", "generate MODEL hi", "cpu"), ("optimum", "export CHECKPOINT", "export")],
)
def test_a_missing_extra_is_named(zoo, tmp_path, module, words, extra):
    paths = {"MODEL": str(zoo.model("llama")), "CHECKPOINT": str(zoo.checkpoint("llama"))}
    code = (
        f"import sys, ngm_onnx.cli; sys.modules[{module!r}] = None; sys.exit(ngm_onnx.cli.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, *(paths.get(word, word) for word in words.split())]
    run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert run.returncode == 1
    assert f'pip install ".[{extra}]"' in run.stderr.splitlines()[-1]


def test_extras_that_do_not_fit_together_are_a_refusal():
    with pytest.raises(NgmError, match=r"NotInThisVersion.*in one command"), naming_extras():
        from huggingface_hub.errors import NotInThisVersion  # noqa: F401


def test_a_wheels_user_is_not_sent_to_a_checkout(monkeypatch, tmp_path):
    monkeypatch.setattr(errors, "__file__", str(tmp_path / "site-packages/ngm_onnx/errors.py"))
    assert errors.install_command("cpu") == 'pip install "ngm-onnx[cpu]"'


@pytest.mark.parametrize("stderr", ["2>&-", "2>/dev/full", "2</dev/null"])
@pytest.mark.parametrize(("name", "code"), [("texts", 0), ("missing", 1)])
def test_a_command_needs_no_stderr(zoo, tmp_path, stderr, name, code):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text("some text")
    (tmp_path / "texts/skipped.png").write_bytes(b"\0")
    words = [
        "index",
        "build",
        tmp_path / name,
        "--tokenizer",
        zoo.model("llama"),
        "-o",
        tmp_path / "out",
        "--json",
    ]
    run = subprocess.run(
        ["sh", "-c", f'"$@" {stderr}', "sh", sys.executable, "-m", "ngm_onnx", *words], stdout=subprocess.PIPE
    )
    assert (run.returncode, "error" in json.loads(run.stdout)) == (code, bool(code))


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_full_stdout_is_one_line_of_error(zoo, options):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "ngm_onnx", "inspect", zoo.model("llama"), *options]
        run = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (run.returncode, run.stderr.splitlines()) == (1, ["error: [Errno 28] No space left on device"])
