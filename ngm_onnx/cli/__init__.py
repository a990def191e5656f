"""The command line. Each verb is a module with `add(verbs)`, and imports nothing heavy until it runs."""

import argparse
import importlib
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr

from ngm_onnx.cli.shared import as_text
from ngm_onnx.errors import NgmError, naming_extras
from ngm_onnx.progress import Remarks

VERBS = ("export", "inspect", "transform", "verify", "generate", "eval", "tune", "bench", "index")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb. Returns 0 on success and 1 on a refusal or a failed check; wrong usage exits with 2."""
    parser = argparse.ArgumentParser(
        prog="ngm-onnx",
        description="Give an exported ONNX language model an n-gram memory, with no training.",
        epilog="example: ngm-onnx transform model.onnx   (ngm-onnx VERB --help has one for each verb)",
    )
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for name in VERBS:
        importlib.import_module(f"{__name__}.{name}").add(verbs)
    args = parser.parse_args(argv)
    if argv is None and (args.run.__module__.endswith("generate") or vars(args).get("audio")):
        # These need transformers for a sound's features alone. It would spend seconds on importing PyTorch.
        os.environ.update(USE_TORCH="0", TRANSFORMERS_NO_ADVISORY_WARNINGS="1")
    if sys.stderr is None:  # or the next file opened would get its number, and what libraries log
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # what it warns of in a damaged file, we refuse
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        with redirect_stderr(Remarks()):
            return _run(args)
    except BrokenPipeError:  # the reader has had enough, as with `| head`
        return 141
    finally:
        _drop_unwritten_text()


def _run(args: argparse.Namespace) -> int:
    try:
        with naming_extras():
            reply = args.run(args)
        print(json.dumps(reply.data, default=str) if args.json else as_text(reply.text), flush=True)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        raise
    except (NgmError, OSError, MemoryError) as error:
        print("error: " + as_text(" ".join(str(error).splitlines())), file=sys.stderr)
        if args.json:
            _print_error_object(error)
        return 1
    return 0 if reply.ok else 1


def _print_error_object(error: Exception) -> None:
    try:
        print(json.dumps({"error": str(error)}), flush=True)
    except BrokenPipeError:
        raise
    except OSError:  # stdout itself may be what failed, and stderr has said so
        pass


def _drop_unwritten_text() -> None:
    """Python flushes again as it exits, and a failure then would change the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
