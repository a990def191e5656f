import argparse
from dataclasses import asdict

import ngm_onnx
from ngm_onnx.cli.shared import Reply, Verbs, add_model, describe_memory, table, verb


def add(verbs: Verbs) -> None:
    parser = verb(verbs, "inspect", run, "show what is found in a model", "inspect model.onnx")
    add_model(parser)


def run(args: argparse.Namespace) -> Reply:
    found = ngm_onnx.inspect(args.model)
    unrecorded = "present, but its metadata was dropped" if found.has_memory else "none"
    rows = [
        ("model", f"{found.model} (opset {found.opset})"),
        ("layers", found.num_layers),
        ("width", f"{found.hidden_size}, {found.stream_dtype}"),
        ("embedding", f"{found.embedding}, {found.embedding_dtype}"),
        ("vocabulary", found.vocab_size or "not stated"),
        ("cache", found.cache),
        *(describe_memory(found.memory) if found.memory else [("memory", unrecorded)]),
    ]
    return Reply(asdict(found), table(rows))
