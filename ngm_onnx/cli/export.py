import argparse

import ngm_onnx
from ngm_onnx.cli.shared import Reply, Verbs, add_output_folder, command, verb


def add(verbs: Verbs) -> None:
    parser = verb(
        verbs, "export", run, "export a PyTorch model to ONNX", "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    parser.add_argument("source", metavar="HF_ID_OR_FOLDER")
    parser.add_argument("--dtype", choices=("fp32", "fp16"), default="fp32", help="default: fp32")
    add_output_folder(parser, "exported/NAME")


def run(args: argparse.Namespace) -> Reply:
    folder = ngm_onnx.export(args.source, args.output, args.dtype, force=args.force)
    return Reply({"folder": folder}, f"Wrote {folder}\nNext:\n  {command('transform', folder)}")
