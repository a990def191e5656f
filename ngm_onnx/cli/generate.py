import argparse
from dataclasses import asdict

import ngm_onnx
from ngm_onnx.cli.shared import Reply, Verbs, add_language, add_model, as_text, given, verb


def add(verbs: Verbs) -> None:
    parser = verb(
        verbs, "generate", run, "continue a prompt, or transcribe a sound", 'model-ngm "What is gravity?"'
    )
    add_model(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="for a speech or image model, the file")
    add_language(parser)
    parser.add_argument(
        "--max-new-tokens", type=int, metavar="N", help="default: 128, or 224 for each 30 s of speech"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="or from those that make up P")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    parser.add_argument(
        "--draft",
        action=argparse.BooleanOptionalAction,
        help="verify several guessed tokens in a step; default: wherever that keeps the result",
    )
    parser.add_argument("--draft-corpus", metavar="INDEX", help="text like the output, to draft from as well")
    parser.add_argument(
        "--strength", type=float, metavar="X", help="of the model's corpus and terms; 0 switches it off"
    )
    parser.add_argument("--sources", action="store_true", help="name the document behind each copied stretch")


def _show(text: str) -> None:
    print(as_text(text), end="", flush=True)


def run(args: argparse.Namespace) -> Reply:
    result = ngm_onnx.generate(**given(args), on_text=None if args.json else _show)
    sources = [f"{stretch.document!r}: {stretch.text!r}" for stretch in result.sources or ()]
    listing = ["", "", "Sources:", *(sources or ["none"])] if args.sources else []
    return Reply(asdict(result), "\n".join(listing))
