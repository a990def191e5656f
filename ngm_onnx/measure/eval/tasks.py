"""`eval --tasks`: a model and its base on the same items of lm-evaluation-harness's tasks."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from ngm_onnx.corpus.overlap import Overlap
from ngm_onnx.errors import NgmError, first_line
from ngm_onnx.folders import StrPath, check_file, new_file
from ngm_onnx.generation.sampling import Sampling
from ngm_onnx.measure.eval.corpora import corpora_in
from ngm_onnx.measure.harness import OnnxLM
from ngm_onnx.measure.scoring import loaders
from ngm_onnx.measure.statistics import Difference, over_items
from ngm_onnx.progress import Remarks

_RUN_CODE = "runs the code that the model writes; allow that with --run-code, in a sandbox"
_SHORTEST_TELLING_TEXT = 40  # characters; a label or a short answer is in any corpus


@dataclass(frozen=True)
class TaskScore:
    task: str
    metric: str
    """With the name of the task's answer filter after a comma, if it has one."""
    items: int
    score: float
    base_score: float | None = None
    difference: Difference | None = None
    """None with no base, and for a metric that is no mean over the items, such as corpus BLEU."""
    verdict: str | None = None
    corpus_items: int = 0
    """How many more were left out, because the model's corpus or the base's holds them."""


def evaluate_tasks(
    model: StrPath,
    tasks: Sequence[StrPath | dict[str, Any]],
    *,
    base: StrPath | None = None,
    task_folder: StrPath | None = None,
    limit: int | None = None,
    shots: int | None = None,
    chat: bool = False,
    batch_size: int = 8,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    run_code: bool = False,
    samples: StrPath | None = None,
    force: bool = False,
    device: str = "cpu",
) -> list[TaskScore]:
    """Run tasks, given by name, YAML file or config. `base` is by default the model without its memory.

    `task_folder` holds more tasks and groups to name. An option left as None keeps each task's own setting.
    `samples` is a JSON Lines file for the answers.
    """
    if min(batch_size, 1 if limit is None else limit) < 1 or min(shots or 0, seed) < 0:
        raise NgmError("the limit and the batch size must be 1 or more, and the shots and the seed 0 or more")
    Sampling(temperature or 0.0, top_k, 1.0 if top_p is None else top_p)  # refuse before the long work
    check_file(samples, force=force, sources=[Path(task) for task in tasks if not isinstance(task, dict)])
    given = {"max_gen_toks": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    generation = {name: value for name, value in given.items() if value is not None}
    if temperature is not None:
        generation["do_sample"] = temperature > 0
    sides, runs = loaders(model, base, device), []
    with _harness():
        loaded = _load(tasks, task_folder, shots, run_code)
        with corpora_in(model, base) as corpora:
            new = {name: _new_items(name, task, limit, corpora) for name, task in loaded["tasks"].items()}
        for load in sides:
            for task in loaded["tasks"].values():
                task.set_fewshot_seed(seed)
            runs.append(
                evaluate(
                    OnnxLM(load(), batch_size=batch_size, chat=chat, generation=generation, seed=seed),
                    loaded,
                    samples={name: np.flatnonzero(flags).tolist() for name, flags in new.items()},
                    bootstrap_iters=0,
                    apply_chat_template=chat,
                    fewshot_as_multiturn=chat,
                    confirm_run_unsafe_code=run_code,
                )
            )
    if samples is not None:
        _write_samples(runs, samples, force)
    groups = {name: [t.task_name for t in group.get_all_tasks()] for name, group in loaded["groups"].items()}
    members = groups | {name: [name] for name in loaded["tasks"]}
    return [
        replace(score, corpus_items=sum(new[leaf].count(False) for leaf in leaves))
        for name, leaves in members.items()
        for score in _scores(name, leaves, runs)
    ]


def _new_items(name: str, task: Any, limit: int | None, corpora: list[Overlap]) -> list[bool]:
    """For each of a task's first `limit` items: whether it has no long text, or one that no corpus holds."""

    def is_new(item: dict[str, Any]) -> bool:
        texts = [v for v in item.values() if isinstance(v, str) and len(v) >= _SHORTEST_TELLING_TEXT]
        return not (texts and any(all(map(corpus.holds, texts)) for corpus in corpora))

    new = list(map(is_new, islice(task.eval_docs, limit)))
    if sum(new) < min(2, len(new)):
        raise NgmError(f"the items of the task {name} are in the corpus, so they cannot judge the model")
    return new


@contextmanager
def _harness() -> Iterator[None]:
    try:
        with redirect_stdout(Remarks()):
            yield
    except NgmError:
        raise
    except Exception as error:  # a task is a program, and can raise anything
        if "HF_ALLOW_CODE_EVAL" in str(error):
            raise NgmError(f"a task {_RUN_CODE}") from error
        raise NgmError(f"lm-evaluation-harness failed: {first_line(error)}") from error


def _load(
    tasks: Sequence[StrPath | dict[str, Any]], folder: StrPath | None, shots: int | None, run_code: bool
) -> dict[str, Any]:
    specs = [task if isinstance(task, dict) else str(task) for task in tasks]
    if run_code:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"
    if folder is not None and not Path(folder).is_dir():
        raise NgmError(f"no such folder: {folder}")
    names = {spec for spec in specs if isinstance(spec, str) and not Path(spec).is_file()}
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not names.issubset(manager.all_tasks):  # listing the harness's own tasks takes seconds
        manager = TaskManager(include_path=folder)
    if unknown := sorted(names.difference(manager.all_tasks)):
        raise NgmError(f"{unknown[0]} is no task's name and no file; `lm-eval ls tasks` lists the names")
    loaded = manager.load(specs)
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) and not run_code:
            raise NgmError(f"the task {name} {_RUN_CODE}")
        own = task.get_config("num_fewshot")  # 0 means that the task takes no examples
        task.set_config("num_fewshot", (own or 0) if shots is None or own == 0 else shots)
    return loaded


def _scores(name: str, leaves: list[str], runs: list[dict[str, Any]]) -> Iterator[TaskScore]:
    for key, value in runs[0]["results"].get(name, {}).items():
        metric, _, answer_filter = key.partition(",")
        if not answer_filter or metric.endswith("_stderr") or not isinstance(value, Real):
            continue
        items = [
            [s.get(metric) for leaf in leaves for s in run["samples"][leaf] if s["filter"] == answer_filter]
            for run in runs
        ]
        score = TaskScore(name, key.removesuffix(",none"), len(items[0]), float(value))
        if len(runs) > 1:
            score = replace(score, base_score=float(runs[1]["results"][name][key]))
            numbers = score.items > 1 and all(isinstance(x, Real | np.bool_) for x in items[0] + items[1])
            if numbers and np.allclose(np.mean(items, axis=1), np.array([score.score, score.base_score])):
                difference = over_items(*np.array(items, np.float64))
                higher = runs[0]["higher_is_better"].get(name, {}).get(metric) is not False
                score = replace(score, difference=difference, verdict=difference.verdict(higher))
        yield score


def _write_samples(runs: list[dict[str, Any]], path: StrPath, force: bool) -> None:
    with new_file(path, force=force) as staged, staged.open("w", encoding="utf-8") as file:
        for task in runs[0]["samples"]:
            by_item = [{sample["doc_id"]: sample for sample in run["samples"][task]} for run in runs]
            for item, sample in by_item[0].items():
                line = {"task": task, "item": item, "prompt": sample["arguments"][0][0]}
                line["target"] = sample["target"]
                for key, samples in zip(("answers", "base_answers"), by_item, strict=False):
                    line[key] = [answer for request in samples[item]["resps"] for answer in request]
                print(json.dumps(line, default=str), file=file)
