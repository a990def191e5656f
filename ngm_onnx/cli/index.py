"""The `index` verbs: build a corpus index, and query it with no model."""

import argparse
import math

import ngm_onnx
from ngm_onnx.cli.shared import Reply, Verbs, add_fields, table, verb


def add(verbs: Verbs) -> None:
    summary = "build and query an index of your texts"
    example = "example: ngm-onnx index build notes/ --tokenizer model/ -o notes.index"
    group = verbs.add_parser("index", help=summary, description=summary.capitalize() + ".", epilog=example)
    actions = group.add_subparsers(required=True, metavar="ACTION")

    parser = verb(
        actions, "build", _build, "index texts", "index build notes/ --tokenizer model/ -o notes.index"
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="text, JSON Lines, gzip or a folder")
    parser.add_argument("--tokenizer", required=True, metavar="MODEL_OR_HF_ID", help="whose tokenizer to use")
    parser.add_argument("-o", "--output", required=True, metavar="INDEX", help="the folder to write")
    parser.add_argument("--force", action="store_true", help="replace an index")
    add_fields(parser)

    parser = verb(actions, "count", _count, "count a phrase", 'index count notes.index " per day"')
    _add_query(parser, "the phrase; in mid-sentence it starts with a space")

    parser = verb(actions, "next", _next, "show what follows a context", 'index next notes.index "How many"')
    _add_query(parser, "the context")
    _add_order(parser)
    parser.add_argument("--top", type=_positive, default=10, help="how many tokens to list; default: 10")
    parser.add_argument("--continuation", metavar="TEXT", help="also give this text's probability")

    parser = verb(
        actions,
        "search",
        _search,
        "show the documents that hold a phrase",
        'index search notes.index " per day"',
    )
    _add_query(parser, "the phrase; in mid-sentence it starts with a space")
    parser.add_argument("--limit", type=_positive, default=10, help="how many documents to list; default: 10")

    parser = verb(
        actions,
        "generate",
        _generate,
        "sample text from the corpus",
        'index generate notes.index "The" --n 3',
    )
    _add_query(parser, "the prompt, which may be left out", nargs="?")
    _add_order(parser)
    parser.add_argument("--max-new-tokens", type=_positive, default=64, metavar="N", help="default: 64")
    parser.add_argument("--seed", type=int, help="for a repeatable sample")


def _add_query(parser: argparse.ArgumentParser, meaning: str, nargs: str | None = None) -> None:
    parser.add_argument("index", metavar="INDEX", help="a folder that `index build` wrote")
    parser.add_argument("text", metavar="TEXT", nargs=nargs, default="", help=meaning)


def _add_order(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--n", type=_positive, help="a fixed order (2: bigrams); default: the longest match")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _build(args: argparse.Namespace) -> Reply:
    skipped: list[str] = []
    index = ngm_onnx.build_index(
        args.files, args.tokenizer, args.output, fields=args.fields, force=args.force, skipped=skipped
    )
    facts = ("path", "num_documents", "num_tokens", "num_bytes", "vocab_size", "fingerprint")
    return Reply(
        {fact: getattr(index, fact) for fact in facts} | {"skipped": skipped},
        f"wrote {index.path}: {index.num_documents:,} documents, {index.num_tokens:,} tokens, "
        f"{index.num_bytes / 1e6:,.1f} MB",
    )


def _count(args: argparse.Namespace) -> Reply:
    index = ngm_onnx.Index(args.index)
    count = index.count(args.text)
    text = str(count)
    if args.text[:1].strip() and (spaced := index.count(" " + args.text)) not in (0, count):
        text += f"\n(and {spaced} with a space before it, which makes other tokens)"
    return Reply({"count": count, "token_ids": index.encode(args.text)}, text)


def _next(args: argparse.Namespace) -> Reply:
    index = ngm_onnx.Index(args.index)
    found = index.next(args.text, args.n)
    top = [
        {
            "token_id": token,
            "token": index.decode([token]),
            "count": count,
            "probability": count / found.total,
        }
        for token, count in zip(found.tokens[: args.top].tolist(), found.counts.tolist(), strict=False)
    ]
    data = {"matched_length": found.length, "count": found.total, "distinct": len(found.tokens), "next": top}
    lines = [
        f"matched length {found.length}, {found.total:,} followers, {len(found.tokens):,} distinct",
        table((repr(row["token"]), row["count"], f"{row['probability']:.4f}") for row in top),
    ]
    if args.continuation is not None:
        steps = index.probabilities(args.text, args.continuation, args.n)
        probability = math.prod(step.probability for step in steps)
        data |= {"probability": probability, "continuation": [step._asdict() for step in steps]}
        lines.append(f"probability of {args.continuation!r}: {probability:.6g}")
    return Reply(data, "\n".join(filter(None, lines)))


def _search(args: argparse.Namespace) -> Reply:
    found = ngm_onnx.Index(args.index).search(args.text, args.limit)
    return Reply(
        {
            "count": found.occurrences,
            "documents": found.documents,
            "hits": [hit._asdict() for hit in found.hits],
        },
        "\n".join(
            [f"{found.occurrences:,} occurrences in {found.documents:,} documents"]
            + [f"{hit.name} ({hit.occurrences}): {hit.snippet!r}" for hit in found.hits]
        ),
    )


def _generate(args: argparse.Namespace) -> Reply:
    index = ngm_onnx.Index(args.index)
    ids = index.generate(args.text, args.max_new_tokens, args.n, args.seed)
    return Reply(
        {"text": index.decode(ids), "token_ids": ids}, index.decode([*index.encode(args.text), *ids])
    )
