"""Folders as people have them: nested, with further graphs, in a Hub cache, in several precisions."""

import hashlib
import json
import shutil

import onnx_ir as ir
import pytest

import ngm_onnx
from ngm_onnx import NgmError
from ngm_onnx.cli import main
from tests import speech, zoo
from tests.parity import NGM
from tests.pipeline.test_files import assert_works, hashes


def names_in(folder):
    return {path.as_posix() for path in hashes(folder)} - {".ngm_onnx"}


@pytest.fixture
def nested(tmp_path):
    """A decoder in a subfolder, a drafter with weights of its own, an adapter and a named template."""
    graph = zoo.copy("llama", "genai-fp32", folder := tmp_path / "model")
    for part in ("text/cpu", "draft"):
        (folder / part).mkdir(parents=True)
        for path in folder.glob("model.onnx*"):
            shutil.copy(path, folder / part)
    for name in ("model.onnx", "model.onnx.data"):
        graph.with_name(name).unlink()
    for name in ("adapters/sql.onnx_adapter", "additional_chat_templates/tool_use.jinja"):
        (folder / name).parent.mkdir()
        (folder / name).write_text("x")
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["decoder"]["filename"] = "text/cpu/model.onnx"
    config["model"]["draft"] = {"filename": "draft/model.onnx", "num_hidden_layers": 4}
    config["model"]["vision"] = {"adapter_filename": "adapters/sql.onnx_adapter"}
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("given", [".", "text/cpu", "text/cpu/model.onnx"])
def test_all_that_genai_config_names_comes_along(nested, tmp_path, given):
    done = ngm_onnx.transform(nested / given, tmp_path / "out", **NGM)
    assert done.model == tmp_path / "out/text/cpu/model.onnx" and names_in(done.folder) == names_in(nested)
    changed = {path.as_posix() for path, _ in hashes(nested).items() - hashes(done.folder).items()}
    assert changed == {"genai_config.json", "text/cpu/model.onnx"}
    config = json.loads((done.folder / "genai_config.json").read_text())["model"]
    assert [config[part]["num_hidden_layers"] for part in ("decoder", "draft")] == [5, 4]
    assert ngm_onnx.verify(done.folder, zoo.checkpoint("llama"), ["cpu"]).passed
    assert ngm_onnx.generate(done.folder, "Hi", max_new_tokens=2).token_ids


def test_adapters_that_an_app_loads_by_path_come_along(tmp_path):
    folder = zoo.copy("llama", "genai-fp32", tmp_path / "model").parent
    (folder / "adapters").mkdir()
    for name in ("a.onnx_adapter", "adapters/b.onnx_adapter"):
        (folder / name).write_text("x")
    assert names_in(ngm_onnx.transform(folder).folder) == names_in(folder)


def test_a_folder_of_model_folders_names_them(tmp_path):
    zoo.copy("llama", "genai-fp32", tmp_path / "cpu/int4")
    with pytest.raises(NgmError, match="name one of: cpu/int4"):
        ngm_onnx.transform(tmp_path, tmp_path.with_name("never"))


@pytest.mark.parametrize("store", ["hub/blobs", "elsewhere/blobs"])
def test_a_hub_caches_shared_blobs_are_the_models_own(tmp_path, store):
    (snapshot := tmp_path / "hub/models--a--b/snapshots/abc").mkdir(parents=True)
    (own := snapshot.parents[1] / "blobs").mkdir()
    for path in zoo.model("llama", "genai-fp32").parent.iterdir():
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        (blob := tmp_path / store / digest[:2] / digest).parent.mkdir(parents=True, exist_ok=True)
        (own / digest).symlink_to(shutil.copy(path, blob))
        (snapshot / path.name).symlink_to(f"../../blobs/{digest}")
    if store.startswith("hub"):
        assert_works(ngm_onnx.transform(snapshot, tmp_path / "out", **NGM).model)
        assert ngm_onnx.generate(snapshot, "Hi", max_new_tokens=2).token_ids
    else:
        with pytest.raises(NgmError, match="leaves the model's folder"):
            ngm_onnx.transform(snapshot, tmp_path / "out")


def test_every_precision_is_transformed_or_named_with_the_reason(tmp_path, capsys):
    graphs = zoo.copy("llama", "transformers-js", tmp_path / "model").parent
    model = ir.load(zoo.model("llama", "genai-int8-cache"))
    ir.external_data.load_to_model(model)
    ir.save(model, graphs / "model_int8.onnx")
    shutil.copy(graphs / "model_int8.onnx", graphs / "model_private.onnx")
    done = speech.transformed(graphs.parent, tmp_path)
    assert "int8" in done.other_graphs.pop("model_int8.onnx")
    assert done.other_graphs == {"model_fp16.onnx": None, "model_q4.onnx": None}
    assert done.left_out == ["model_int8.onnx", "model_private.onnx"]
    chunks = json.loads((done.folder / "config.json").read_text())["transformers.js_config"]
    assert chunks["use_external_data_format"] == {"model.onnx": 3, "model_fp16.onnx": 2, "model_q4.onnx": 2}
    found = ngm_onnx.verify(done.folder, zoo.checkpoint("llama"), ["cpu"])
    assert found.failures == [] and {row.graph for row in found.comparisons} == {
        "model.onnx",
        *done.other_graphs,
    }

    (graphs / "model.onnx").unlink()
    assert main(["transform", str(graphs.parent)]) == 0
    said = capsys.readouterr().out
    assert "also transformed  model_q4.onnx" in said and "model_int8.onnx: a quantised cache" in said


def test_files_of_other_models_nearby_do_no_harm(tmp_path):
    graph = zoo.copy("llama", "optimum", tmp_path / "models/llama")
    (tmp_path / "genai_config.json").write_text("")
    shutil.copy(zoo.model("t5").with_name("encoder_model.onnx"), graph.parent)
    (tmp_path / "a.txt").write_text(speech.TEXT)
    assert ngm_onnx.evaluate(graph, tmp_path / "a.txt").perplexity > 1
