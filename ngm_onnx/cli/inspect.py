import argparse
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import ngm_onnx
from ngm_onnx.cli.shared import (
    Reply,
    Verbs,
    add_force,
    add_model,
    add_texts,
    describe_memory,
    given,
    table,
    verb,
)
from ngm_onnx.folders import check_picture

if TYPE_CHECKING:
    from ngm_onnx.measure.inspect.alignment import Alignment


def add(verbs: Verbs) -> None:
    parser = verb(verbs, "inspect", run, "show what is found in a model", "model.onnx")
    add_model(parser)
    add_texts(parser)
    parser.add_argument("--plot", metavar="PNG", help="draw how the stream meets the text's n-gram vectors")
    add_force(parser, "an existing picture")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of the text; default: 2000")


def run(args: argparse.Namespace) -> Reply:
    if args.plot and not args.texts:
        args.misuse("--plot needs --text")
    if args.plot:
        check_picture(args.plot, force=args.force, sources=map(Path, args.texts))
    if args.fields and not args.texts:
        args.misuse("--field needs --text")
    found = ngm_onnx.inspect(args.model)
    unrecorded = "present, but its metadata was dropped" if found.has_memory else "none"
    rows = [
        ("model", f"{found.model} (opset {found.opset})"),
        ("layers", f"{found.num_layers}" + ", in the decoder of an encoder-decoder" * found.has_encoder),
        ("no place for NGM", f"{found.why_no_ngm}; --corpus and --terms work")
        if found.why_no_ngm
        else ("width", f"{found.hidden_size}, {found.stream_dtype}"),
        ("embedding", f"{found.embedding}, {found.embedding_dtype}" if found.embedding else "not found"),
        ("vocabulary", found.vocab_size or "not stated"),
        ("cache", found.cache),
        *(describe_memory(found.memory) if found.memory else [("memory", unrecorded)]),
    ]
    if not args.texts:
        return Reply(asdict(found), table(rows))
    seen = ngm_onnx.alignment(**given(args, but=("plot", "force")))
    picture = ngm_onnx.draw_alignment(seen, args.plot, force=args.force) if args.plot else None
    lines = [table(rows), "", _layers(seen), *[f"Wrote {picture}"] * bool(picture)]
    return Reply(asdict(found) | {"alignment": asdict(seen), "plot": picture}, "\n".join(lines))


def _layers(seen: "Alignment") -> str:
    """Means over the n-gram sizes."""
    curves = (seen.cosine, seen.shuffled_cosine, seen.random_cosine)
    rows: list[tuple[object, ...]] = [("layer", "cosine", "shuffled", "random", "gate open", "injection")]
    for layer, injection in enumerate(seen.injection):
        *cosines, opened = (fmean(size[layer] for size in curve) for curve in (*curves, seen.gate_open))
        rows.append((layer, *(f"{cosine:+.3f}" for cosine in cosines), f"{opened:.0%}", f"{injection:.4%}"))
    return table(rows)
