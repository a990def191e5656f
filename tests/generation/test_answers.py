"""`index answers` makes a draft corpus of what the model says."""

import json

import pytest

import ngm_onnx
from ngm_onnx import Generator, NgmError
from ngm_onnx.cli import main
from ngm_onnx.generation import answers
from ngm_onnx.generation.rows import Generation

PROMPTS = ["the cat sat on the mat and then", "a dog", "one two three", "a dog", "why"]


@pytest.fixture
def model(zoo):
    return zoo.model("llama", "genai-fp32")


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "_BATCH_POSITIONS", 70)  # so that there are several batches
    (path := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    return path


def test_it_holds_each_distinct_prompts_answer_and_nothing_else(model, prompts, tmp_path, capsys):
    arguments = [model, prompts, "-o", tmp_path / "index", "--max-new-tokens", 12, "--raw", "--json"]
    assert main(["index", "answers", *map(str, arguments)]) == 0
    assert json.loads(capsys.readouterr().out)["num_documents"] == 4
    generator = Generator(model)
    wanted = {
        f"{prompts}:{line}": generator.generate(PROMPTS[line - 1], max_new_tokens=12, raw=True).token_ids
        for line in (1, 2, 3, 5)
    }
    assert {name: ids.tolist() for name, ids in ngm_onnx.Index(tmp_path / "index").each_document()} == wanted


def interrupt_the_second_batch(monkeypatch, cause=KeyboardInterrupt):
    calls, generate = [], Generator.generate_batch

    def counted(self, batch, **options):
        if calls:
            raise cause
        calls.append(len(batch))
        return generate(self, batch, **options)

    monkeypatch.setattr(Generator, "generate_batch", counted)
    return calls


@pytest.mark.parametrize("cause", [KeyboardInterrupt, MemoryError, NgmError])
def test_an_interruption_keeps_the_answers_so_far(model, prompts, tmp_path, monkeypatch, cause):
    calls = interrupt_the_second_batch(monkeypatch, cause)
    with pytest.raises(cause):
        ngm_onnx.index_answers(model, prompts, tmp_path / "index", max_new_tokens=12, raw=True)
    assert 0 < ngm_onnx.Index(tmp_path / "index").num_documents == calls[0] < 4


def test_but_never_in_place_of_an_index(model, prompts, tmp_path, monkeypatch):
    old = ngm_onnx.build_index_from_ids([("old", [1, 2, 3])], model, tmp_path / "index")
    interrupt_the_second_batch(monkeypatch)
    with pytest.raises(NgmError, match="--force"):
        ngm_onnx.index_answers(model, prompts, old.path)
    with pytest.raises(KeyboardInterrupt):
        ngm_onnx.index_answers(model, prompts, old.path, max_new_tokens=12, raw=True, force=True)
    assert [entry.name for entry in ngm_onnx.Index(old.path).documents()] == ["old"]


def test_an_answer_ends_before_an_id_that_the_tokenizer_lacks(model, prompts, tmp_path, monkeypatch):
    answer = Generation(token_ids=[5, 6, 9999, 7])
    monkeypatch.setattr(Generator, "generate_batch", lambda _, batch, **__: [answer] * len(batch))
    index = ngm_onnx.index_answers(model, prompts, tmp_path / "index")
    assert [ids.tolist() for _, ids in index.each_document()] == [[5, 6]] * 4


def test_empty_answers_are_named_as_the_cause(model, prompts, tmp_path, monkeypatch):
    answer = Generation(token_ids=[2], stop_reason="stop")
    monkeypatch.setattr(Generator, "generate_batch", lambda _, batch, **__: [answer] * len(batch))
    with pytest.raises(NgmError, match="every prompt is empty; try without --raw"):
        ngm_onnx.index_answers(model, prompts, tmp_path / "index", raw=True)


def test_a_bad_prompt_is_named_before_any_is_answered(model, prompts, tmp_path, monkeypatch):
    calls = interrupt_the_second_batch(monkeypatch)
    prompts.write_text("fine\n" + "word " * 5000)
    with pytest.raises(NgmError, match=r"prompts\.txt:2: the prompt has"):
        ngm_onnx.index_answers(model, prompts, tmp_path / "index")
    assert not calls
    assert [path.name for path in tmp_path.iterdir()] == ["prompts.txt"]
