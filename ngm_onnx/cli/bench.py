import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

import ngm_onnx
from ngm_onnx.cli.shared import Reply, Verbs, add_force, add_model, given, integers, table, verb
from ngm_onnx.folders import check_picture

if TYPE_CHECKING:
    from ngm_onnx.measure.bench.compare import Benchmark


def add(verbs: Verbs) -> None:
    parser = verb(verbs, "bench", run, "time a model against its base", "model-ngm --plot latency.png")
    add_model(parser)
    parser.add_argument("--base", metavar="MODEL", help="default: the model with its memory taken out")
    parser.add_argument("--plot", metavar="PNG", help="draw the latency figure")
    add_force(parser, "an existing picture")
    parser.add_argument("--lengths", type=integers, metavar="N,N", help="default: 256,1024,2048,4096")
    parser.add_argument("--batches", type=integers, metavar="N,N", help="default: 1,8")
    parser.add_argument("--phases", nargs="+", choices=("prefill", "decode"), help="default: both")
    parser.add_argument("--seconds", type=float, metavar="S", help="to spend on each case; default: 8")
    parser.add_argument("--loads", type=int, metavar="N", help="how often to load both models; default: 8")
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each core")
    parser.add_argument("--all-logits", action="store_true", help="in a prefill, as most hosts compute them")


def run(args: argparse.Namespace) -> Reply:
    draw = args.plot and ngm_onnx.draw_latency  # a missing extra shows before the minutes of timing
    if args.plot:
        check_picture(args.plot, force=args.force)
    found = ngm_onnx.bench(**given(args, but=("plot", "force")))
    written = f"\nWrote {draw(found, args.plot, force=args.force)}" if draw else ""
    return Reply(asdict(found), describe(found) + written)


def describe(found: "Benchmark") -> str:
    rows: list[tuple[object, ...]] = [
        ("phase", "tokens", "batch", "base ms", "model ms", "overhead [95%]", "rounds")
    ]
    for timing in found.timings:
        times = (f"{seconds * 1e3:.2f}" for seconds in (timing.base_seconds, timing.seconds))
        case = timing.case.phase, timing.case.length, timing.case.batch
        rows.append((*case, *times, timing.ratio.as_overhead(), timing.rounds))
    peaks = [
        f"peak memory, {p.case}: base {_size(p.base_bytes)}, model {_size(p.bytes)}" for p in found.peaks
    ]
    return "\n".join([table(rows), *peaks, *(f"skipped: {reason}" for reason in found.skipped)])


def _size(count: int | None) -> str:
    return "unknown" if count is None else f"{count / 1e6:,.0f} MB"
