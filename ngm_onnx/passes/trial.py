"""Check a pass's nodes by ONNX's inference, on inputs of a made-up size. It needs no runtime."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from ngm_onnx.decoder.memory import PREFIX
from ngm_onnx.errors import NgmError, first_line

BATCH, POSITIONS = 3, 5

Example = tuple[ir.DataType, list[int | None]]
"""The type and shape that a value has for BATCH rows of POSITIONS tokens."""


def check(model: ir.Model, examples: Mapping[ir.Value, Example], result: ir.Value, like: ir.Value) -> None:
    """Refuse a result that cannot be computed from `examples`, or differs from `like` in type or shape."""
    graph = onnx.GraphProto(name="trial")
    seen: set[object] = set()

    def include(value: ir.Value | None) -> bool:
        """Add all that a value comes from. False if some of that has no known type."""
        if value is None or value in seen:
            return True
        node = value.producer()
        if value not in examples and node is not None and str(node.name).startswith(PREFIX):
            seen.update(node.outputs)
            known = all(map(include, node.inputs))
            graph.node.append(ir.to_proto(node))
            return known
        seen.add(value)
        shape = value.shape.numpy() if value.shape is not None and value.shape.is_static() else None
        dtype, dims = examples.get(value, (value.dtype, shape))
        graph.input.append(onnx.helper.make_tensor_value_info(str(value.name), dtype or 0, dims))
        return dtype is not None

    if not isinstance(result, ir.Value):
        raise NgmError(f"the function must return one value of the graph, not {type(result).__name__}")
    if not include(result):
        return
    opsets = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    try:
        trial = onnx.shape_inference.infer_shapes(
            onnx.helper.make_model(graph, opset_imports=opsets),
            check_type=True,
            strict_mode=True,
            data_prop=True,
        ).graph
    except onnx.shape_inference.InferenceError as error:
        raise NgmError(f"for {BATCH} rows of {POSITIONS} tokens, {first_line(error)}") from error
    for info in (*trial.input, *trial.value_info):
        if info.name == result.name:
            _compare(ir.serde.deserialize_value_info_proto(info, None), *examples[like])


def _compare(found: ir.Value, dtype: ir.DataType, wanted: list[int | None]) -> None:
    shape = wanted if found.shape is None else [dim if isinstance(dim, int) else None for dim in found.shape]
    differs = any(None not in (a, b) and a != b for a, b in zip(shape, wanted, strict=False))
    if differs or len(shape) != len(wanted) or found.dtype != dtype:
        raise NgmError(
            f"for {BATCH} rows of {POSITIONS} tokens, the result is {found.dtype} {shape}, "
            f"and must be {dtype} {wanted}"
        )
