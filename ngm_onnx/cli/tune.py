import argparse
from dataclasses import asdict

import ngm_onnx
from ngm_onnx.cli.shared import (
    Reply,
    Verbs,
    add_force,
    add_model,
    add_texts,
    command,
    describe_left_out,
    describe_ngm,
    given,
    table,
    verb,
)


def add(verbs: Verbs) -> None:
    parser = verb(
        verbs, "tune", run, "find the settings that suit your text", "model --text notes/ -o recipe.toml"
    )
    add_model(parser)
    add_texts(parser)
    parser.add_argument("-o", "--output", required=True, metavar="TOML", help="the recipe to write")
    add_force(parser, "an existing recipe")
    parser.add_argument(
        "--corpus",
        action="append",
        metavar="PATH",
        help="also fit this corpus's weights; with no --text, on a part of it",
    )
    parser.add_argument("--neighbours", action="store_true", help="fit them for transform --neighbours")
    parser.add_argument("--no-ngm", dest="ngm", action="store_false", help="fit only the corpus's weights")
    parser.add_argument("--budget", type=int, metavar="N", help="tokens to run in all; default: 140000")
    parser.add_argument("--seed", type=int, help="default: 0")


def run(args: argparse.Namespace) -> Reply:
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
        corpus = [word for path in args.corpus or () for word in ("--corpus", path)]
        step = command("transform", args.model, "--recipe", args.output, *corpus)
        ending = f"Wrote {args.output}, with only what was better.\nNext:\n  {step}"
    else:
        ending = f"Nothing beats the base on the held-out text. Wrote {args.output}, which changes nothing."
    return Reply(asdict(done) | {"output": args.output}, f"{table(rows)}\n{ending}")
