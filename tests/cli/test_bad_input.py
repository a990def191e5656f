"""Each mistake gets one clear line, a non-zero exit and no output."""

import onnx_ir as ir
import pytest

import ngm_onnx

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def refused(cli, tmp_path):
    def check(reason, *arguments):
        run = cli("transform", *arguments, "-o", tmp_path / "out")
        assert (run.code, run.out, run.err.count("\n")) == (1, "", 1), run
        assert reason in run.err
        assert not list(tmp_path.glob("*out*"))

    return check


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("model.onnx", None, "does not exist"),
        ("model.onnx", lambda content: b"", "is empty"),
        ("model.onnx", lambda content: content[: len(content) // 2], "truncated"),
        ("model.onnx", lambda content: LFS_POINTER, "Git LFS pointer"),
        ("model.onnx.data", None, "is missing"),
        ("model.onnx.data", lambda content: content[:-10], "truncated"),
        ("model.onnx.data", lambda content: LFS_POINTER, "Git LFS pointer"),
        ("genai_config.json", lambda content: content[:50], "genai_config.json as UTF-8 JSON"),
        ("genai_config.json", lambda content: content.decode().encode("utf-16"), "as UTF-8 JSON"),
    ],
)
def test_a_bad_file(zoo, tmp_path, refused, name, damage, reason):
    graph = zoo.copy("llama", "genai-fp32", tmp_path / "source")
    path = graph.with_name(name)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    refused(reason, graph)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--layers 1,4", "layer 4 is out of range: the model has layers 0 to 3"),
        ("--layers=-1", "layer -1 is out of range"),
        ("--ngrams 0,2", "from 1 to 64"),
        ("--ngrams 65", "from 1 to 64"),
        ("--scale nan", "finite"),
        ("--scale inf", "finite"),
        ("--no-ngm", "nothing to add"),
        ("--recipe missing.toml", "missing.toml"),
        ("--corpus missing", "missing"),
    ],
)
def test_a_bad_option(zoo, refused, options, reason):
    refused(reason, zoo.model("llama"), *options.split())


def test_an_encoder(zoo, refused):
    refused("encoder", zoo.model("bert", "optimum-encoder"))


def test_a_model_that_has_the_memory(zoo, tmp_path, refused):
    refused("already has", ngm_onnx.transform(zoo.model("llama"), tmp_path / "once").folder)


@pytest.mark.parametrize("old", ["attention_mask", "past_key_values"])
def test_a_mask_or_cache_by_another_name(zoo, tmp_path, refused, old):
    model = ir.load(graph := zoo.copy("llama", "optimum", tmp_path / "source"))
    for value in model.graph.inputs:
        value.name = value.name.replace(old, "other")
    ir.save(model, graph)
    refused("may be a cache or a mask", graph)


def test_an_empty_folder(tmp_path, refused):
    (tmp_path / "empty").mkdir()
    refused("holds no .onnx file", tmp_path / "empty")


def test_a_file_name_cannot_drive_the_terminal(tmp_path, refused):
    refused(r"\x1b[2J", tmp_path / "\x1b[2J\n.onnx")


@pytest.mark.parametrize("words", ["", "frobnicate", "transform", "transform m --layers x", "generate m"])
def test_wrong_usage_exits_with_2(cli, words):
    assert cli(*words.split()).code == 2


@pytest.mark.parametrize("count", ["4.0", '"4"'])
def test_a_layer_count_that_cannot_be_raised(zoo, cli, tmp_path, count):
    graph = zoo.copy("llama", "optimum", tmp_path / "model")
    graph.with_name("config.json").write_text(f'{{"num_hidden_layers": {count}}}')
    run = cli("transform", graph)
    assert run.code == 1
    assert "config.json: num_hidden_layers must be a whole number" in run.err
