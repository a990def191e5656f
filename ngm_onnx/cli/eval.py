import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

import ngm_onnx
from ngm_onnx.cli.shared import (
    Reply,
    Verbs,
    add_audio,
    add_model,
    add_texts,
    describe_left_out,
    given,
    how_many,
    refuse_stray,
    table,
    verb,
)

if TYPE_CHECKING:
    from ngm_onnx.measure.eval.tasks import TaskScore
    from ngm_onnx.measure.statistics import Difference

_TOO_WIDE = 0.2  # nats; such an interval could hide a change of a tenth
_NO_BASE = "none: the model has no memory, and no --base is given"


def add(verbs: Verbs) -> None:
    parser = verb(verbs, "eval", run, "tell whether the memory helps", "model-ngm --text notes.txt")
    add_model(parser)
    parser.add_argument("--base", metavar="MODEL", help="default: MODEL with its memory taken out")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--tasks",
        type=lambda names: names.split(","),
        metavar="NAMES",
        help="tasks of lm-evaluation-harness, or their YAML files, with commas between",
    )
    add_audio(parser, what)
    add_texts(parser, what)
    parser.add_argument(
        "--terms", metavar="FILE", help="with --audio, count their misses; default: the model's"
    )
    parser.add_argument("--seed", type=int, help="default: 0")
    option = parser.add_argument_group("with --text").add_argument
    option("--max-tokens", type=int, metavar="N", help="sample a longer text; 0 takes all; default: 32000")
    option("--window", type=int, metavar="N", help="the longest context; default: 512")
    option("--lines", action="store_true", default=None, help="also count the lines that are wholly right")
    option = parser.add_argument_group("with --tasks; by default, each task's own setting").add_argument
    option("--task-folder", metavar="DIR", help="YAML files of your own tasks and groups, to name in --tasks")
    option("--limit", type=int, metavar="N", help="the first N items of each task")
    option("--shots", type=int, metavar="N", help="examples in each prompt")
    option("--chat", action="store_true", default=None, help="apply the chat template")
    option("--batch-size", type=int, metavar="N", help="prompts that generate together; default: 8")
    option("--max-new-tokens", type=int, metavar="N")
    option("--temperature", type=float, metavar="T")
    option("--top-k", type=int, metavar="K")
    option("--top-p", type=float, metavar="P")
    option("--run-code", action="store_true", default=None, help="let a task run code that the model wrote")
    option("--samples", metavar="JSONL", help="write each prompt and its answers here")
    option("--force", action="store_true", default=None, help="replace an existing file of samples")


def run(args: argparse.Namespace) -> Reply:
    if args.audio is not None:
        refuse_stray(args, ngm_onnx.evaluate_speech, "--audio")
        return _speech(args)
    if args.texts:
        refuse_stray(args, ngm_onnx.evaluate, "--text")
        return _text(args)
    refuse_stray(args, ngm_onnx.evaluate_tasks, "--tasks")
    return _tasks(args)


def _speech(args: argparse.Namespace) -> Reply:
    found = ngm_onnx.evaluate_speech(**given(args))
    rows = [("clips", f"{found.clips:,}, with {how_many(found.words, 'word')}")]
    rows += [("left out", f"{how_many(found.corpus_clips, 'clip')} whose text is in the corpus")] * bool(
        found.corpus_clips
    )
    rows.append(("word errors", _share(found.wer, found.base_wer, found.difference)))
    if found.terms_missed is not None:
        missed = _share(found.terms_missed, found.base_terms_missed, found.terms_difference)
        rows.append((f"terms missed, of {found.terms_said:,}", missed))
        rows += [("missed most", ", ".join(list(found.missed)[:10]))] * bool(found.missed)
    rows.append(("verdict", found.verdict) if found.verdict else ("base", _NO_BASE))
    return Reply(asdict(found), table(rows))


def _text(args: argparse.Namespace) -> Reply:
    found = ngm_onnx.evaluate(**given(args))
    sampled = f", sampled from {found.text_tokens:,} (--max-tokens 0 takes all)"
    rows = [
        ("tokens", f"{found.tokens:,}" + sampled * (found.tokens < found.text_tokens)),
        *describe_left_out(found.corpus_tokens),
        ("perplexity", f"{found.perplexity:.4f}"),
    ]
    if found.difference is None:
        rows.append(("base", _NO_BASE))
    else:
        why = f" (an effect takes a change of {found.threshold:.1%} or more, and an interval without 0)"
        if found.difference.high - found.difference.low > _TOO_WIDE:
            why = " (too little text to tell: give more, or raise --max-tokens)"
        rows += [
            ("base", f"{found.base_perplexity:.4f}"),
            ("change", f"{found.difference.as_percent()}, 95% interval"),
            ("top-1 changed", f"{found.top1_changed:.2%} of predictions"),
            ("verdict", str(found.verdict) + why * (found.verdict == "no effect")),
        ]
    rows.append(("top-1 right", _share(found.top1, found.base_top1, found.top1_difference)))
    if found.exact_lines is not None:
        rows.append(
            (
                f"lines right, of {found.lines:,}",
                _share(found.exact_lines, found.base_exact_lines, found.lines_difference),
            )
        )
    return Reply(asdict(found), table(rows))


def _share(share: float, base: float | None, difference: "Difference | None") -> str:
    return f"{share:.1%}" + (
        f", base {base:.1%}: {difference.as_points(max(1, share, base or 0))}" if difference else ""
    )


def _tasks(args: argparse.Namespace) -> Reply:
    scores = ngm_onnx.evaluate_tasks(**given(args))
    header = ("task", "metric", "items", "score", "base", "change, 95% interval", "verdict")
    left_out = {score.task: score.corpus_items for score in scores if score.corpus_items}
    notes = [f"{task}: left out {count:,} items that are in the corpus" for task, count in left_out.items()]
    return Reply(
        {"scores": list(map(asdict, scores))}, "\n".join([table([header, *map(_row, scores)]), *notes])
    )


def _row(s: "TaskScore") -> tuple[object, ...]:
    base = "-" if s.base_score is None else f"{s.base_score:.4f}"
    change = f"{d.mean:+.4f} [{d.low:+.4f}, {d.high:+.4f}]" if (d := s.difference) else "-"
    return s.task, s.metric, s.items, f"{s.score:.4f}", base, change, s.verdict or "-"
