"""Make values from inside a loaded graph into fp32 outputs, which `Runner.start` can then be asked for."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

import onnx_ir as ir

from ngm_onnx.decoder import branches
from ngm_onnx.passes.builder import Builder
from ngm_onnx.passes.splice import Surgery

_FP32 = ir.DataType.FLOAT


def tap(model: ir.Model, sums: Sequence[Mapping[str, Sequence[ir.Value]]]) -> None:
    """`sums` has an entry for each body. It maps an output's name to the values that add up to it."""
    builders = [Builder(model, body) for body in branches.bodies(model.graph)]
    for name in sums[0]:
        totals = [
            reduce(partial(build.op, "Add"), [build.op("Cast", part, to=_FP32) for part in wanted[name]])
            for build, wanted in zip(builders, sums, strict=True)
        ]
        branches.add_output(model.graph, totals, like=ir.val(name, _FP32))


def tap_exposed(model: ir.Model) -> None:
    """Output all that the passes just run on this model have exposed, under the names that they gave."""
    splices = Surgery.on(model).splices
    tap(model, [{name: [value] for name, value in into.exposed.items()} for into in splices])
