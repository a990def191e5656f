"""The `index` verbs: build and change a corpus index, and query it with no model."""

import argparse
import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ngm_onnx
from ngm_onnx.cli.shared import (
    READABLE,
    Reply,
    Verbs,
    add_fields,
    add_force,
    add_model,
    command,
    given,
    how_many,
    table,
    verb,
)
from ngm_onnx.text.files import file_of, suffix_of
from ngm_onnx.text.skips import by_reason

if TYPE_CHECKING:
    from ngm_onnx.corpus.index import Index
    from ngm_onnx.corpus.update import Change

_LARGEST_FILES = 5


def add(verbs: Verbs) -> None:
    summary = "build, change and query an index of your texts"
    example = "example: ngm-onnx index build notes/ --tokenizer model/ -o notes.index"
    group = verbs.add_parser("index", help=summary, description=summary.capitalize() + ".", epilog=example)
    actions = group.add_subparsers(required=True, metavar="ACTION")

    parser = verb(actions, "build", _build, "index texts", "notes/ --tokenizer model/ -o notes.index")
    parser.add_argument("paths", nargs="+", metavar="FILE", help=READABLE)
    parser.add_argument("--tokenizer", required=True, metavar="MODEL_OR_HF_ID", help="whose tokenizer to use")
    parser.add_argument("-o", "--output", required=True, metavar="INDEX", help="the folder to write")
    add_force(parser, "an index; its shards are kept where their texts are the same")
    parser.add_argument(
        "--shard-tokens",
        type=_positive,
        metavar="N",
        help="the most tokens in a shard; default: what the index had, or 16000000",
    )
    _add_reading(parser)

    summary = "index a model's answers to your prompts, to draft from"
    parser = verb(actions, "answers", _answers, summary, "model-ngm prompts.txt -o answers.index")
    add_model(parser)
    parser.add_argument(
        "prompts", metavar="PROMPTS", help="one on each line, or JSON, CSV or Parquet records"
    )
    parser.add_argument("-o", "--output", required=True, metavar="INDEX", help="the folder to write")
    add_force(parser, "an index")
    add_fields(parser, "prompt, question or messages")
    parser.add_argument("--max-new-tokens", type=_positive, metavar="N", help="of each answer; default: 128")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")

    parser = verb(actions, "add", _add, "add texts to an index, or update them", "notes.index more-notes.txt")
    _add_index(parser)
    parser.add_argument("paths", nargs="+", metavar="FILE", help=READABLE)
    parser.add_argument(
        "--tokenizer", metavar="MODEL_OR_HF_ID", help="for conversations: whose chat template"
    )
    _add_reading(parser)

    parser = verb(actions, "remove", _remove, "remove documents from an index", "notes.index notes/old.txt")
    _add_index(parser)
    parser.add_argument(
        "names", nargs="+", metavar="NAME", help="as `index list` shows it, or a file or folder"
    )

    parser = verb(actions, "list", _list, "list the documents in an index", "notes.index")
    _add_index(parser)

    parser = verb(actions, "count", _count, "count a phrase", 'notes.index " per day"')
    _add_query(parser, "the phrase; in mid-sentence it starts with a space")

    parser = verb(actions, "next", _next, "show what follows a context", 'notes.index "How many"')
    _add_query(parser, "the context")
    _add_order(parser)
    parser.add_argument("--top", type=_positive, default=10, help="how many tokens to list; default: 10")
    parser.add_argument("--continuation", metavar="TEXT", help="also give this text's probability")

    parser = verb(
        actions, "search", _search, "show the documents that hold a phrase", 'notes.index " per day"'
    )
    _add_query(parser, "the phrase; in mid-sentence it starts with a space")
    _add_phrase(parser, "--and", "a document must hold this phrase too")
    _add_phrase(parser, "--or", "this phrase will do in place of the one before it")
    parser.add_argument("--limit", type=_positive, default=10, help="how many documents to list; default: 10")

    parser = verb(actions, "generate", _generate, "sample text from the corpus", 'notes.index "The" --n 3')
    _add_query(parser, "the prompt, which may be left out", nargs="?")
    _add_order(parser)
    parser.add_argument("--max-new-tokens", type=_positive, default=64, metavar="N", help="default: 64")
    parser.add_argument("--seed", type=int, help="for a repeatable sample")


def _add_index(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("index", metavar="INDEX", help="a folder that `index build` wrote")


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add_fields(parser)
    parser.add_argument(
        "--verbatim",
        action="store_true",
        help="keep markup and base64, and read JSON and CSV whole unless --field is given",
    )
    parser.add_argument(
        "--cluster", metavar="ADDRESS", help="a Dask scheduler whose workers build the shards"
    )


def _add_query(parser: argparse.ArgumentParser, meaning: str, nargs: str | None = None) -> None:
    _add_index(parser)
    parser.add_argument("text", metavar="TEXT", nargs=nargs, default="", help=meaning)


def _add_phrase(parser: argparse.ArgumentParser, option: str, meaning: str) -> None:
    """Their order matters, so both options share one list."""
    parser.add_argument(
        option, dest="more", action="append", type=lambda text: (option, text), metavar="TEXT", help=meaning
    )


def _add_order(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--n", type=_positive, help="a fixed order (2: bigrams); default: the longest match")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _build(args: argparse.Namespace) -> Reply:
    skipped: list[str] = []
    index = ngm_onnx.build_index(**given(args), skipped=skipped)
    suffixes, largest = _contents(index)
    data = _facts(index) | {"by_suffix": suffixes, "largest": largest} | _skips(skipped)
    lines = [
        f"wrote {index.path}: {_size(index)}",
        "by suffix:",
        table(
            ((row["suffix"] or "none", how_many(row["files"], "file"), _tokens(row)) for row in suffixes), 2
        ),
        "largest files:",
        table(((_one_line(row["name"]), _tokens(row)) for row in largest), 2),
        *_skips_table(skipped),
        f"to see every document: {command('index', 'list', index.path)}",
    ]
    return Reply(data, "\n".join(lines))


def _answers(args: argparse.Namespace) -> Reply:
    index = ngm_onnx.index_answers(**given(args))
    use = command("generate", args.model, "PROMPT", "--draft-corpus", index.path)
    return Reply(_facts(index), f"wrote {index.path}: {_size(index)}\nto draft from it: {use}")


def _add(args: argparse.Namespace) -> Reply:
    skipped: list[str] = []
    change = ngm_onnx.add_to_index(**given(args), skipped=skipped)
    replaced = f" in place of {change.removed:,}" if change.removed else ""
    summary = (
        f"added {how_many(change.added, 'document')}{replaced}; {args.index} now has {_size(change.updated)}"
    )
    return Reply(_changes(change) | _skips(skipped), "\n".join([summary, *_skips_table(skipped)]))


def _remove(args: argparse.Namespace) -> Reply:
    change = ngm_onnx.remove_from_index(**given(args))
    summary = f"removed {how_many(change.removed, 'document')}; {args.index} now has {_size(change.updated)}"
    return Reply(_changes(change), summary)


def _facts(index: "Index") -> dict[str, Any]:
    facts = ("path", "num_documents", "num_tokens", "num_shards", "num_bytes", "vocab_size", "fingerprint")
    return {fact: getattr(index, fact) for fact in facts}


def _changes(change: "Change") -> dict[str, Any]:
    return _facts(change.updated) | {"added": change.added, "removed": change.removed}


def _size(index: "Index") -> str:
    shards = f" in {index.num_shards:,} shards" if index.num_shards > 1 else ""
    documents, megabytes = how_many(index.num_documents, "document"), index.num_bytes / 1e6
    return f"{documents}, {index.num_tokens:,} tokens, {megabytes:,.1f} MB{shards}"


def _skips(skipped: list[str]) -> dict[str, Any]:
    return {"skipped": skipped, "skipped_by_reason": by_reason(skipped)}


def _skips_table(skipped: list[str]) -> list[str]:
    rows = [(reason, f"{len(skips):,}") for reason, skips in by_reason(skipped).items()]
    return ["skipped:", table(rows, 2)] if rows else []


def _contents(index: "Index") -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """What went in, by suffix, and the largest files."""
    by_file: Counter[str] = Counter()
    for entry in index.entries():
        by_file[file_of(entry.name)] += entry.num_tokens  # a record counts towards its file
    files, tokens = Counter[str](), Counter[str]()
    for name, count in by_file.items():
        suffix = suffix_of(Path(name))
        files[suffix] += 1
        tokens[suffix] += count
    return (
        [{"suffix": key, "files": files[key], "num_tokens": count} for key, count in tokens.most_common()],
        [{"name": name, "num_tokens": count} for name, count in by_file.most_common(_LARGEST_FILES)],
    )


def _tokens(row: dict[str, Any]) -> str:
    return f"{row['num_tokens']:,} tokens"


def _one_line(name: str) -> str:
    return name.replace("\n", "\\n")


def _list(args: argparse.Namespace) -> Reply:
    entries = [entry._asdict() for entry in ngm_onnx.Index(args.index).documents()]
    return Reply({"documents": entries}, table((_tokens(row), _one_line(row["name"])) for row in entries))


def _hints(index: "Index", text: str) -> list[str]:
    """Where a space at the edge of a phrase hides occurrences of it."""
    hints = []
    if text[:1].strip() and (spaced := index.count_spaced(text)):
        hints.append(f"(and {spaced} with a space before it, which makes other tokens)")
    trimmed = text.rstrip(" ")
    if trimmed not in ("", text) and (count := index.count(trimmed) + index.count_spaced(trimmed)):
        hints.append(f"({count} without the space at its end, which is mostly a part of the next token)")
    return hints


def _count(args: argparse.Namespace) -> Reply:
    index = ngm_onnx.Index(args.index)
    count = index.count(args.text)
    text = "\n".join([str(count), *_hints(index, args.text)])
    return Reply({"count": count, "token_ids": index.encode(args.text)}, text)


def _next(args: argparse.Namespace) -> Reply:
    index = ngm_onnx.Index(args.index)
    found = index.next(args.text, args.n)
    top = [
        {
            "token_id": token,
            "token": index.spell(token),
            "count": count,
            "probability": count / found.total,
        }
        for token, count in zip(found.tokens[: args.top].tolist(), found.counts.tolist(), strict=False)
    ]
    data = {"matched_length": found.length, "count": found.total, "distinct": len(found.tokens), "next": top}
    lines = [
        f"matched length {found.length}, {how_many(found.total, 'follower')}, {len(found.tokens):,} distinct",
        table((repr(row["token"]), row["count"], f"{row['probability']:.4f}") for row in top),
    ]
    if args.text.endswith(" ") and args.continuation is None:
        lines.append("(a space is mostly a part of the next token, so try the context without its last)")
    if args.continuation is not None:
        steps = index.probabilities(args.text, args.continuation, args.n)
        probability = math.prod(step.probability for step in steps)
        data |= {"probability": probability, "continuation": [step._asdict() for step in steps]}
        lines.append(f"probability of {args.continuation!r}: {probability:.6g}")
    return Reply(data, "\n".join(filter(None, lines)))


def _search(args: argparse.Namespace) -> Reply:
    index = ngm_onnx.Index(args.index)
    clauses = [[args.text]]
    for option, text in args.more or ():
        if option == "--and":
            clauses.append([])
        clauses[-1].append(text)
    found = index.search_all(clauses, args.limit)
    texts = [text for clause in clauses for text in clause]
    hints = [f"{text!r}: {hint}" if args.more else hint for text in texts for hint in _hints(index, text)]
    return Reply(
        {
            "count": found.occurrences,
            "documents": found.documents,
            "hits": [hit._asdict() for hit in found.hits],
        },
        "\n".join(
            [f"{how_many(found.occurrences, 'occurrence')} in {how_many(found.documents, 'document')}"]
            + [f"{hit.name} ({hit.occurrences}): {hit.snippet!r}" for hit in found.hits]
            + hints
        ),
    )


def _generate(args: argparse.Namespace) -> Reply:
    index = ngm_onnx.Index(args.index)
    ids = index.generate(args.text, args.max_new_tokens, args.n, args.seed)
    text = index.decode(ids, inside=bool(args.text))
    return Reply({"text": text, "token_ids": ids}, args.text + text)
