import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

import ngm_onnx
from ngm_onnx.cli.shared import Reply, Verbs, add_model, table, verb

if TYPE_CHECKING:
    from ngm_onnx.measure.verify.report import Verification

_HEADER = ("graph", "runtime", "scenario", "error", "base error", "KL", "top-1", "effect", "term", "mix", "")


def add(verbs: Verbs) -> None:
    parser = verb(verbs, "verify", run, "check a transformed model in each runtime", "model-ngm")
    add_model(parser)
    parser.add_argument(
        "--reference", metavar="HF_ID_OR_FOLDER", help="the PyTorch model; default: the one export recorded"
    )
    parser.add_argument(
        "--runtimes",
        nargs="+",
        metavar="NAME",
        help="any of cpu, cuda, webgpu and openvino, which must then run; default: those that are installed",
    )


def run(args: argparse.Namespace) -> Reply:
    runtimes = args.runtimes and ",".join(args.runtimes).split(",")
    found = ngm_onnx.verify(args.model, args.reference, runtimes, args.device)
    return Reply(asdict(found) | {"passed": found.passed}, describe(found), found.passed)


def describe(found: "Verification") -> str:
    several = len({row.graph for row in found.comparisons}) > 1
    rows = [
        (
            row.graph * several,
            *(row.runtime, row.scenario, *map(_number, (row.error, row.base_error, row.kl))),
            *(f"{row.top1:.0%}", *map(_number, (row.effect, row.term_error, row.mix_error))),
            "ok" if row.ok else "FAILED",
        )
        for row in found.comparisons
    ]
    columns = [column for column in zip(_HEADER, *rows, strict=True) if any(column[1:])]
    yardstick = f"{found.reference} in PyTorch" if found.reference else "none, so the model's own single pass"
    lines = [f"Reference: {yardstick}", table(zip(*columns, strict=True))] if rows else []
    lines += [f"skipped: {reason}" for reason in found.skipped]
    lines += [f"failed: {reason}" for reason in found.failures]
    lines.append("PASSED" if found.passed else "FAILED")
    return "\n".join(lines)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"
