import argparse
import textwrap
from dataclasses import asdict

import ngm_onnx
from ngm_onnx.cli.shared import (
    DEVICES,
    Reply,
    Verbs,
    add_fields,
    add_output_folder,
    command,
    describe_memory,
    given,
    integers,
    table,
    verb,
)
from ngm_onnx.decoder.naming import DECODERS
from ngm_onnx.passes.settings import GATES

_EXAMPLES = {
    "prompt": (["--text", "FILE"], "Hello"),
    "text": (["--text", "PAIRS", "--field", "SOURCE,TARGET"], "Hello"),
    "audio": (["--audio", "MANIFEST"], "SOUND"),
    "image": ([], "IMAGE"),
}


def add(verbs: Verbs) -> None:
    parser = verb(verbs, "transform", run, "write a copy of a model that has the memory", "model.onnx")
    parser.add_argument(
        "model", metavar="MODEL_OR_HF_ID", help="an .onnx file, its folder, or what export takes"
    )
    add_output_folder(parser, "beside the input, with -ngm added to its name")
    parser.add_argument("--layers", type=integers, metavar="1,14", help="0-based; default: 1 and L//2 - 1")
    parser.add_argument("--ngrams", type=integers, metavar="2,3", help="n-gram sizes; default: 2,3")
    parser.add_argument("--scale", type=float, help="default: 0.1")
    parser.add_argument("--gate", choices=GATES, help="default: relu")
    parser.add_argument(
        "--recipe", metavar="TOML", help="settings from a file; the options above override it"
    )
    option = parser.add_argument_group("a memory of your own texts").add_argument
    option(
        "--corpus", action="append", metavar="PATH", help="an index, a text file or a folder; may be repeated"
    )
    add_fields(parser)
    option("--terms", metavar="FILE", help="words and phrases to favour, one on each line")
    option("--no-ngm", dest="ngm", action="store_false", help="add only the corpus and the terms")
    option(
        "--neighbours",
        action=argparse.BooleanOptionalAction,
        help="gains more, for one slow pass over the corpus",
    )
    option("--strength", type=float, metavar="X", help="scales what they add; default: 1")
    option(
        "--adjustable",
        action=argparse.BooleanOptionalAction,
        help="let an app set the strength for each request",
    )
    option("--corpus-size", metavar="200MB", help="keep only as much of the corpus as fits")
    option("--device", choices=DEVICES, help="for that pass; default: cpu")


def run(args: argparse.Namespace) -> Reply:
    done = ngm_onnx.transform(**given(args))
    rows = [*describe_memory(done.memory), ("nodes", f"{done.nodes_added} added")]
    if done.corpus_switched_off:
        rows.append(("corpus" if args.corpus else "terms", "left out, text and all: it is switched off"))
    if done.why_no_ngm:
        rows.append(("NGM", f"left out: {done.why_no_ngm}"))
    if alike := [name for name, problem in done.other_graphs.items() if problem is None]:
        rows.append(("also transformed", ", ".join(alike)))
    rows += [("left out", f"{name}: {problem}") for name, problem in done.other_graphs.items() if problem]
    if size := (done.memory.corpus or {}).get("pruned_to"):
        rows.append(
            ("size", f"at most {size}: what did not fit is left out, and passages count as documents")
        )
    if done.tables:
        rows.append(("tables", f"{done.tables.name}, {done.tables.stat().st_size / 1e6:,.1f} MB"))
    rows.append(("copied", ", ".join(done.copied) or "nothing"))
    if done.left_out:
        rows.append(("not copied", textwrap.shorten(", ".join(done.left_out), 90)))
    model, (judged_on, prompt) = (
        done.model if done.model.stem not in DECODERS and done.other_graphs else done.folder,
        _EXAMPLES[done.takes],
    )
    steps = [
        (command("verify", done.folder), "# is it right?"),
        *[(command("eval", model, *judged_on), "# does it help you?")] * bool(judged_on),
        (command("generate", model, prompt), ""),
    ]
    return Reply(
        asdict(done), f"Wrote {done.model}\n{table(rows, indent=2)}\nNext:\n{table(steps, indent=2)}"
    )
