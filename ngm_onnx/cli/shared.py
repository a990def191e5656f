"""What the verbs have in common: their options, their reply, and safe printing."""

import argparse
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from inspect import signature
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from ngm_onnx.decoder.memory import Memory

Verbs: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

DEVICES = ("cpu", "cuda", "webgpu")
READABLE = "text, JSON, CSV, Parquet, HTML, PDF, Word, a notebook or a folder"

_OPTION_OF = {"fields": "field", "texts": "text", "ngm": "no-ngm"}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Reply(NamedTuple):
    """A verb's result: `data` for --json, `text` for a person, and whether to exit with 0."""

    data: dict[str, Any]
    text: str
    ok: bool = True


def verb(
    verbs: Verbs, name: str, run: Callable[[argparse.Namespace], Reply], summary: str, example: str
) -> argparse.ArgumentParser:
    """Add a verb, with --json. `example` holds the arguments of the one that its help shows."""
    parser = verbs.add_parser(
        name,
        help=summary,
        description=summary[0].upper() + summary[1:] + ".",
        epilog=f"example:\n  %(prog)s {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run, misuse=parser.error)
    return parser


def add_model(parser: argparse.ArgumentParser) -> None:
    """The model to run, and where."""
    parser.add_argument("model", metavar="MODEL", help="an .onnx file or its folder")
    parser.add_argument("--device", choices=DEVICES, default="cpu", help="default: cpu")


def add_output_folder(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", help=f"default: {default}")
    add_force(parser, "the files that this verb wrote there")


def add_force(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--force", action="store_true", help=f"replace {what}")


def add_fields(
    parser: argparse.ArgumentParser, usual: str = "the usual ones, such as question,answer"
) -> None:
    """Which parts of a record are its text, as `args.fields`."""
    parser.add_argument(
        "--field",
        dest="fields",
        action="extend",
        type=lambda names: names.split(","),
        metavar="NAME",
        help=f"the JSON, CSV or Parquet fields to read; default: {usual}",
    )


def add_texts(parser: argparse.ArgumentParser, group: Any = None) -> None:
    """--text, in `group` if one is given, and --field."""
    (group or parser).add_argument(
        "--text",
        dest="texts",
        nargs="+",
        action="extend",
        metavar="FILE",
        help=READABLE,
    )
    add_fields(parser)


def add_audio(parser: argparse.ArgumentParser, group: Any = None) -> None:
    """--audio, in `group` if one is given, and --language."""
    (group or parser).add_argument(
        "--audio", metavar="MANIFEST", help="JSON Lines of audio (a path) and text"
    )
    add_language(parser)


def add_language(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--language", metavar="en", help="of the speech; by default, Whisper tells it")


def refuse_stray(args: argparse.Namespace, function: Callable[..., object], mode: str) -> None:
    """Exit with the usage if an option was given that the function for this `mode` does not take."""
    if stray := given(args, but=signature(function).parameters):
        name = next(iter(stray)).replace("_", "-")
        args.misuse(f"--{_OPTION_OF.get(name, name)} does not go with {mode}")


def given(args: argparse.Namespace, *, but: Collection[str] = ()) -> dict[str, Any]:
    """A verb's options as its function's arguments. One with no value keeps the function's default."""
    left_out = {"run", "misuse", "json", *but}
    return {name: value for name, value in vars(args).items() if value is not None and name not in left_out}


def integers(text: str) -> tuple[int, ...]:
    """An option's value such as 1,14."""
    return tuple(int(part) for part in text.split(","))


def as_text(text: str) -> str:
    """Escape control characters, so that a model's or a file's text cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def table(rows: Iterable[Sequence[object]], indent: int = 0) -> str:
    """Rows as left-aligned columns."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(" " * indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def command(*words: object) -> str:
    """A command to suggest, quoted so that it is safe to paste."""
    return "python -m ngm_onnx " + shlex.join(map(str, words))


def how_many(number: int, thing: str) -> str:
    return f"{number:,} {thing}" + "s" * (number != 1)


def describe_left_out(corpus_tokens: int) -> list[tuple[str, str]]:
    """A row for a table, if there is anything to say."""
    return [("left out", f"{corpus_tokens:,} tokens that are in the corpus")] if corpus_tokens else []


def describe_ngm(ngm: dict[str, Any]) -> str:
    layers, ngrams = (",".join(map(str, ngm[key])) for key in ("layers", "ngrams"))
    return f"layers {layers}; n-grams {ngrams}; scale {ngm['scale']:g}; gate {ngm['gate']}"


def describe_memory(memory: "Memory") -> list[tuple[str, str]]:
    """Rows for a table."""
    rows = []
    if memory.ngm:
        rows.append(("NGM", describe_ngm(memory.ngm)))
    if corpus := memory.corpus:
        traits = [f"{corpus['tokens']:,} tokens in {how_many(corpus['documents'], 'document')}"]
        traits += [name for name in ("neighbours", "adjustable") if corpus.get(name)]
        rows.append(("corpus", f"{', '.join(traits)}, strength {corpus.get('strength', 1):g}"))
    if terms := memory.terms:
        rows.append(("terms", f"{len(terms['terms']):,}, strength {terms['strength']:g}"))
    if memory.has_text:
        rows.append(("", "anyone with this model can recover the text"))
    if memory.passes:
        rows.append(("own passes", ", ".join(memory.passes)))
    if memory.history_layers:
        total = memory.num_layers + memory.history_layers
        rows.append(("history", f"a host must now carry {total} cache layers, not {memory.num_layers}"))
    return rows
