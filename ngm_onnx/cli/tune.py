import argparse
from dataclasses import asdict

import ngm_onnx
from ngm_onnx.cli.shared import (
    Reply,
    Verbs,
    add_audio,
    add_force,
    add_model,
    add_texts,
    command,
    describe_left_out,
    describe_ngm,
    given,
    refuse_stray,
    table,
    verb,
)


def add(verbs: Verbs) -> None:
    parser = verb(
        verbs, "tune", run, "find the settings that suit your text", "model --text notes/ -o recipe.toml"
    )
    add_model(parser)
    add_texts(parser)
    add_audio(parser)
    parser.add_argument("-o", "--output", required=True, metavar="TOML", help="the recipe to write")
    add_force(parser, "an existing recipe")
    parser.add_argument(
        "--corpus",
        action="append",
        metavar="PATH",
        help="also fit this corpus's weights; with no --text, on a part of it",
    )
    parser.add_argument(
        "--neighbours", action="store_true", default=None, help="fit them for transform --neighbours"
    )
    parser.add_argument(
        "--no-ngm", dest="ngm", action="store_false", default=None, help="fit only the corpus's weights"
    )
    parser.add_argument("--budget", type=int, metavar="N", help="tokens to run in all; default: 140000")
    parser.add_argument("--seed", type=int, help="default: 0")


def run(args: argparse.Namespace) -> Reply:
    if args.audio is not None:
        return _speech(args)
    refuse_stray(args, ngm_onnx.tune, "a text")
    if not (args.texts or args.corpus):
        args.misuse("give --text, --corpus or both")
    done = ngm_onnx.tune(**given(args))
    rows = [("tokens", f"{done.search_tokens:,} to choose on, {done.held_out_tokens:,} held out")]
    rows += describe_left_out(done.corpus_tokens)
    for name, trial in (("best NGM", done.ngm), ("corpus", done.corpus)):
        if trial:
            change = (
                f"{trial.perplexity_without:.4f} -> {trial.perplexity:.4f}, {trial.difference.as_percent()}"
            )
            rows += [
                (name, describe_ngm(asdict(trial.settings)) if trial is done.ngm else "fitted"),
                ("  held out", f"perplexity {change}: {trial.verdict}"),
            ]
    if done.verdict == "better":
        ending = f"Wrote {args.output}, with only what was better.\n{_next_step(args)}"
    else:
        ending = f"Nothing beats the base on the held-out text. Wrote {args.output}, which changes nothing."
    return Reply(asdict(done) | {"output": args.output}, f"{table(rows)}\n{ending}")


def _speech(args: argparse.Namespace) -> Reply:
    args.ngm = None  # it is left out anyway
    refuse_stray(args, ngm_onnx.tune_speech, "--audio")
    if not args.corpus:
        args.misuse("--audio takes --corpus")
    done = ngm_onnx.tune_speech(**given(args))
    rows = [
        ("clips", f"{done.fitted_clips:,} to fit on, {done.held_out_clips:,} held out"),
        *[("left out", f"{done.corpus_clips:,}, whose text is in the corpus")] * bool(done.corpus_clips),
        (
            "word errors",
            f"base {done.base_wer:.1%}, default weights {done.default_wer:.1%}, fitted {done.wer:.1%}",
        ),
        ("the better weights", f"{done.difference.as_points(most=float('inf'))}: {done.verdict}"),
    ]
    ending = f"with the {'fitted' if done.wer < done.default_wer else 'default'} weights.\n{_next_step(args)}"
    ending = "which switches the corpus off." if done.verdict == "worse" else ending
    return Reply(asdict(done) | {"output": args.output}, f"{table(rows)}\nWrote {args.output}, {ending}")


def _next_step(args: argparse.Namespace) -> str:
    corpus = [word for path in args.corpus or () for word in ("--corpus", path)]
    return f"Next:\n  {command('transform', args.model, '--recipe', args.output, *corpus)}"
