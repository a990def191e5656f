import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from lm_eval.api.instance import Instance

import ngm_onnx
from ngm_onnx import Generator, NgmError, Runner
from ngm_onnx.cli import main
from ngm_onnx.measure.harness import OnnxLM
from tests import parity
from tests.measure import texts
from tests.measure.texts import words

PROMPTS = [[10 + n, 300 - n, *range(20, 20 + n % 4)] for n in range(24)]


@pytest.fixture(autouse=True)
def offline_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return texts.with_word_tokens(tmp_path_factory.mktemp("words") / "model")


@pytest.fixture(scope="module")
def items(model):
    """Questions whose right answer is what the model says."""
    generator, path = Generator(model), model.parent.parent / "items.jsonl"
    answers = [generator.generate(ids, max_new_tokens=3).text for ids in PROMPTS]
    rows = [
        {"question": words(ids), "answer": answer, "choices": [answer, words([7, 8, 9])]}
        for ids, answer in zip(PROMPTS, answers, strict=True)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def task(items, name, output_type, *metrics, **settings):
    return {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(items)}},
        "test_split": "test",
        "output_type": output_type,
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "metric_list": [{"metric": metric} for metric in metrics],
    } | settings


def generation(items, **settings):
    limits = {"until": ["\n"], "max_gen_toks": 3}
    return task(items, "say", "generate_until", "exact_match", generation_kwargs=limits, **settings)


def request(*arguments):
    return Instance("loglikelihood", {}, arguments, 0)


def test_log_likelihoods_are_those_of_pytorch_where_contexts_are_shared(model):
    ids = parity.IDS
    pairs = [(ids[:12], ids[12:]), (ids[:12], [9, 9]), (ids[:5], ids[5:8]), ([*ids[:3], 9, 9, 9], [4])]
    lm = OnnxLM(Runner(model))
    found = lm.loglikelihood([request(words(context), " " + words(answer)) for context, answer in pairs])
    found.append((lm.loglikelihood_rolling([request(words(ids))])[0], False))
    for (context, answer), (total, _) in zip([*pairs, ([2], ids)], found, strict=True):
        logits = parity.expected("llama", context + answer)[1][len(context) - 1 : -1]
        expected = logits[np.arange(len(answer)), answer] - np.logaddexp.reduce(logits, axis=1)
        assert total == pytest.approx(expected.sum(), abs=1e-3)


def test_a_wrecked_model_is_worse_in_each_kind_of_task(model, items, tmp_path):
    group = {
        "group": "all",
        "task": [generation(items)],
        "aggregate_metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "group.yaml").write_text(json.dumps(group))
    tasks = [
        "all",
        task(items, "greedy", "loglikelihood", "acc", "perplexity", doc_to_target=" {{answer}}"),
        task(items, "choose", "multiple_choice", "acc", doc_to_choice="choices", doc_to_target=0),
    ]
    wrecked = parity.transformed(model, tmp_path, scale=50)
    scores = ngm_onnx.evaluate_tasks(
        wrecked, tasks, task_folder=tmp_path, batch_size=5, samples=tmp_path / "samples.jsonl"
    )
    found = {(score.task.split("::")[-1], score.metric): score for score in scores}
    for key in (("say", "exact_match"), ("all", "exact_match"), ("greedy", "acc")):
        assert (found[key].items, found[key].base_score, found[key].verdict) == (24, 1, "worse")
    assert found["choose", "acc"].base_score == 1
    no_mean = found["greedy", "perplexity"]
    assert no_mean.score > no_mean.base_score
    assert no_mean.difference is None
    with pytest.raises(ngm_onnx.NgmError, match="exists"):
        ngm_onnx.evaluate_tasks(wrecked, tasks, samples=tmp_path / "samples.jsonl")
    first = json.loads((tmp_path / "samples.jsonl").read_text().splitlines()[0])
    assert first["base_answers"] == [first["target"]] != first["answers"]


def test_both_models_get_the_same_examples_and_draws(zoo, items, tmp_path, capsys):
    (file := tmp_path / "say.yaml").write_text(json.dumps(generation(items, fewshot_split="test")))
    model, runs = str(zoo.model("llama")), []
    for options in (["--temperature", "2", "--top-k", "20"], []):
        options += ["--chat", "--shots", "2", "--limit", "6", "--samples", str(tmp_path / "out.jsonl")]
        assert main(["eval", model, "--base", model, "--tasks", str(file), "--json", *options]) == 0
        assert json.loads(capsys.readouterr().out)["scores"][0]["verdict"] == "no effect"
        runs.append([json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()])
        (tmp_path / "out.jsonl").unlink()
    assert [line["answers"] == line["base_answers"] for line in runs[0]] == [True] * 6
    assert [line["answers"] for line in runs[0]] != [line["answers"] for line in runs[1]]
    assert runs[0][0]["prompt"].count("<|im_start|>user") == 3


def test_a_task_that_runs_code_needs_consent(model, items, monkeypatch):
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")
    marked = generation(items, unsafe_code=True)
    with pytest.raises(NgmError, match="--run-code"):
        ngm_onnx.evaluate_tasks(model, [marked])
    assert ngm_onnx.evaluate_tasks(model, [marked], limit=2, run_code=True)[0].score == 1


def test_the_gsm8k_script_writes_a_task_that_runs(zoo, tmp_path, monkeypatch):
    for split in ("train", "test"):
        rows = [{"question": f"What is {n} + 1?", "answer": f"One more.\n#### {n + 1}"} for n in range(3)]
        (tmp_path / f"gsm8k-{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(sys, "argv", ["gsm8k.py", str(tmp_path), str(tmp_path / "task")])
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gsm8k.py"), run_name="__main__")
    scores = ngm_onnx.evaluate_tasks(zoo.model("llama"), [tmp_path / "task/gsm8k.yaml"], max_new_tokens=4)
    assert [(score.metric, score.items) for score in scores] == [("accuracy", 3), ("repeated_4grams", 3)]
    scored = script["score"]({"answer": "3\n#### 1,200"}, ["7 b c d 7 b c d #### $1200. 5"])
    assert scored == {"accuracy": 1, "repeated_4grams": 1 / 8}


def test_items_that_are_in_the_corpus_are_left_out(model, tmp_path):
    rows = [{"question": words(range(n, n + 12)), "answer": "w7"} for n in range(100, 300, 20)]
    (items := tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (known := tmp_path / "known.jsonl").write_text("\n".join(map(json.dumps, rows[:6])))
    index = ngm_onnx.build_index(known, model, tmp_path / "index")
    with_corpus = ngm_onnx.transform(model, tmp_path / "out", corpus=index.path).folder
    (score,) = ngm_onnx.evaluate_tasks(with_corpus, [generation(items)], samples=tmp_path / "s.jsonl")
    assert (score.items, score.corpus_items) == (4, 6)
    asked = [json.loads(line)["prompt"] for line in (tmp_path / "s.jsonl").read_text().splitlines()]
    assert asked == [row["question"] for row in rows[6:]]
    with pytest.raises(NgmError, match="are in the corpus"):
        ngm_onnx.evaluate_tasks(with_corpus, [generation(items)], limit=6)
