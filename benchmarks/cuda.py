"""Check and time NGM on CUDA, offline, on random fp16 weights in Qwen3's shapes. See docs/cuda.md."""

import argparse
import json
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

import ngm_onnx
from ngm_onnx.cli import bench, verify
from ngm_onnx.cli.shared import integers
from ngm_onnx.decoder.hooks import remove_memory
from ngm_onnx.measure.bench.work import Case, Work
from ngm_onnx.runtime import providers

FP16, INT32, INT64 = ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64
CONTEXT = 8192


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 151_936


SHAPES = {
    "tiny": Shape(4, 64, 96, 4, 2, 32, 512),
    "qwen3-0.6b": Shape(28, 1024, 3072, 16),
    "qwen3-8b": Shape(36, 4096, 12288, 32),
}


def write_model(shape: Shape, folder: Path) -> Path:
    """A decoder in the form of onnxruntime-genai's builder. Its weights are made one at a time."""
    tape, rng = ir.tape.Tape(), np.random.default_rng(0)
    noise = rng.standard_normal(1_000_003, np.float32)

    def constant(array: Any) -> ir.Value:
        return tape.initializer(ir.tensor(array), f"weight.{len(tape.initializers)}")

    def matrix(rows: int, columns: int, spread: float | None = None) -> ir.Value:
        shift, scale = rng.integers(len(noise)), spread or rows**-0.5

        def make() -> ir.TensorProtocol:
            return ir.tensor(np.resize((np.roll(noise, shift) * scale).astype(np.float16), (rows, columns)))

        return tape.initializer(
            ir.LazyTensor(make, FP16, ir.Shape([rows, columns])), f"weight.{len(tape.initializers)}"
        )

    def op(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return tape.op(op_type, inputs, attributes)

    def ones(size: int) -> ir.Value:
        return constant(np.ones(size, np.float16))

    def norm(x: ir.Value, size: int) -> ir.Value:
        return op("SimplifiedLayerNormalization", x, ones(size), epsilon=1e-6)

    def add_and_norm(stream: ir.Value, branch: ir.Value) -> tuple[ir.Value, ir.Value]:
        inputs = [stream, branch, ones(shape.width)]
        outputs = tape.op_multi_out(
            "SkipSimplifiedLayerNormalization",
            inputs,
            {"epsilon": 1e-6},
            num_outputs=4,
            domain="com.microsoft",
        )
        outputs[1].name = outputs[2].name = ""
        return outputs[3], outputs[0]

    def heads(x: ir.Value, count: int) -> ir.Value:
        projected = op("MatMul", x, matrix(shape.width, count * shape.head_size))
        normed = norm(op("Reshape", projected, constant(np.array([0, -1, shape.head_size]))), shape.head_size)
        return op("Reshape", normed, constant(np.array([0, -1, count * shape.head_size])))

    ids, mask = (
        ir.val("input_ids", INT64, ["batch", "new"]),
        ir.val("attention_mask", INT64, ["batch", "total"]),
    )
    one = constant(np.array([1]))
    last = op("Cast", op("Sub", op("ReduceSum", mask, one, keepdims=0), one), to=INT32)
    total = op("Cast", op("Gather", op("Shape", mask), constant(np.array(1))), to=INT32)
    angles = np.outer(np.arange(CONTEXT), 1e6 ** -np.linspace(0, 1, shape.head_size // 2, endpoint=False))
    rotary = [constant(wave(angles).astype(np.float16)) for wave in (np.cos, np.sin)]
    stream = op("Gather", matrix(shape.vocabulary, shape.width, 0.5), ids)
    x, pasts, presents = norm(stream, shape.width), [], []
    for layer in range(shape.layers):
        past, present = (
            [
                ir.val(f"{name}.{layer}.{kind}", FP16, ["batch", shape.kv_heads, rows, shape.head_size])
                for kind in ("key", "value")
            ]
            for name, rows in (("past_key_values", "past"), ("present", "total"))
        )
        value = op("MatMul", x, matrix(shape.width, shape.kv_heads * shape.head_size))
        attended, *_ = tape.op_multi_out(
            "GroupQueryAttention",
            [heads(x, shape.heads), heads(x, shape.kv_heads), value, *past, last, total, *rotary],
            {"num_heads": shape.heads, "kv_num_heads": shape.kv_heads, "do_rotary": 1},
            outputs=[ir.Value(), *present],
            domain="com.microsoft",
        )
        stream, x = add_and_norm(
            stream, op("MatMul", attended, matrix(shape.heads * shape.head_size, shape.width))
        )
        gate, up = (op("MatMul", x, matrix(shape.width, shape.mlp)) for _ in range(2))
        inner = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        stream, x = add_and_norm(stream, op("MatMul", inner, matrix(shape.mlp, shape.width)))
        pasts += past
        presents += present
    logits = ir.val("logits", FP16, ["batch", "new", shape.vocabulary])
    tape.op("MatMul", [x, matrix(shape.width, shape.vocabulary)], output=logits)
    graph = ir.Graph(
        [ids, mask, *pasts],
        [logits, *presents],
        nodes=tape.nodes,
        initializers=tape.initializers,
        opset_imports={"": 22, "com.microsoft": 1},
        name="random",
    )
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))
    ir.save(ir.Model(graph, ir_version=10), folder / "model.onnx", external_data="model.onnx.data")
    return folder / "model.onnx"


@dataclass(frozen=True)
class Placement:
    """Operators by type, where ONNX Runtime has placed them."""

    on_device: Counter[str]
    on_host: Counter[str]
    copies: int
    """Between the host and the device."""
    captures: bool


def placement(path: Path, device: str) -> dict[str, Placement]:
    """Of the base and of the model."""
    found = {}
    for side, edit in (("base", remove_memory), ("model", None)):
        options = ort.SessionOptions()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with tempfile.TemporaryDirectory() as scratch:
            options.optimized_model_filepath = str(placed := Path(scratch, "placed.onnx"))
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "data"
            )
            runner = ngm_onnx.Runner(path, device, edit, options)
            copies = sum(node.op_type.startswith("Memcpy") for node in ir.load(placed).graph.all_nodes())
        counts: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        for part in runner.session.get_provider_graph_assignment_info():
            counts[part.ep_name.lower().startswith(device)].update(node.op_type for node in part.get_nodes())
        found[side] = Placement(counts[True], counts[False], copies, runner.captures)
    return found


def launches(path: Path) -> str:
    """Kernels in one decode step. ONNX Runtime's wheels cannot count them, but PyTorch's profiler can."""
    try:
        import torch
    except ModuleNotFoundError:
        torch = None
    if torch is None or not torch.cuda.is_available():
        return "not counted: that takes a CUDA build of PyTorch"
    counts = []
    for edit in (remove_memory, None):
        runner = ngm_onnx.Runner(path, "cuda", edit)
        runner.captures = False
        work = Work(runner, Case("decode", 256, 1))
        work.prepare()
        work()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            work()
        counts.append(sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()))
    return "base {}, model {}".format(*counts)


def run(name: str, folder: Path, device: str, **timing: Any) -> bool:
    """Print the findings for one shape, and return whether its checks passed."""
    print(f"\n== {name} on {device} ==", flush=True)
    model = ngm_onnx.transform(write_model(SHAPES[name], folder / "base"), folder / "ngm").model
    # The largest shape would take minutes on the CPU, so there CUDA's own single pass is the yardstick.
    checked = ngm_onnx.verify(model, runtimes=[device] if name == "qwen3-8b" else ["cpu", device])
    print(verify.describe(checked), flush=True)

    base, ours = placement(model, device).values()
    added = ours.on_device - base.on_device
    print(f"operators added on the device: {added.total()} to {base.on_device.total()}")
    print(f"operators added on the host: {dict(ours.on_host - base.on_host) or 'none'}")
    print(f"copies between them: base {base.copies}, model {ours.copies}")
    print(f"CUDA graphs: base {base.captures}, model {ours.captures}")
    if device == "cuda":
        print(f"kernel launches in a decode step: {launches(model)}", flush=True)
    print(bench.describe(ngm_onnx.bench(model, device=device, **timing)), flush=True)
    placed = ours.copies == base.copies and ours.captures == (device == "cuda")
    return checked.passed and not checked.skipped and placed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3-0.6b", "qwen3-8b"])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--lengths", type=integers, default=(256, 1024, 2048, 4096), metavar="N,N")
    parser.add_argument("--batches", type=integers, default=(1, 8), metavar="N,N")
    parser.add_argument("--seconds", type=float, default=4.0, help="for each timed case")
    parser.add_argument("--loads", type=int, default=3, help="of both models, for the intervals")
    options = vars(parser.parse_args(argv))
    passed = True
    try:
        providers.require(options["device"])
        for name in options.pop("shapes"):
            with tempfile.TemporaryDirectory() as scratch:
                passed &= run(name, Path(scratch), **options)
    except ngm_onnx.NgmError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print("\nPASSED" if passed else "\nFAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
