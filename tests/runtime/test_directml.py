"""Only operators and types that DirectML registers. The provider itself needs Windows, and is not run.

The table is the part that we use of ONNX Runtime's docs/OperatorKernels.md and OperatorRegistration.cpp.
"""

import onnx
import onnx_ir as ir
import pytest

import ngm_onnx
from ngm_onnx.decoder import flow
from ngm_onnx.decoder.memory import is_ours
from tests.parity import with_each_corpus

FLOATS = {ir.DataType.FLOAT, ir.DataType.FLOAT16}
NUMBERS = FLOATS | {ir.DataType.INT32}
ANY = NUMBERS | {ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8}
NEWEST_OPSET = 21
REGISTERED = {
    operator: types
    for operators, types in [
        ("Exp GroupQueryAttention Log MatMul Pow ReduceMean Relu Softmax Sqrt TopK", FLOATS),
        ("Add Clip CumSum Div Max Min Mul ReduceMax ReduceMin ReduceSum Sub", NUMBERS),
        ("Equal Greater GreaterOrEqual Less", NUMBERS),
        ("Cast Concat Expand Gather GatherElements Identity Reshape ScatterElements", ANY),
        ("Shape Slice Split Squeeze Transpose Unsqueeze Where", ANY),
    ]
    for operator in operators.split()
}


def unregistered(path):
    """Of the operators that we add and that run in each step. The others are folded as the model loads."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(path)))
    inputs, found = set(model.graph.inputs), set()
    for node in filter(is_ours, model.graph):
        if inputs.isdisjoint(flow.behind(node.outputs)):
            continue
        since = (
            onnx.defs.get_schema(node.op_type, model.opset_imports[""]).since_version
            if not node.domain
            else 1
        )
        dtype = flow.dtype_of(node.inputs[0])
        if dtype not in REGISTERED.get(node.op_type, ()) or since > NEWEST_OPSET:
            found.add((node.op_type, dtype.name))
    return found


@pytest.mark.parametrize(
    "form", ["genai-dml", "genai-fp32", "genai-embeds", "optimum-fp16", "optimum-nocache"]
)
def test_every_operator_is_registered(zoo, tmp_path, form):
    assert unregistered(ngm_onnx.transform(zoo.model("llama", form), tmp_path / "out").model) == set()


@pytest.mark.parametrize("kind", ["terms", "neighbours", "mixture"])
def test_so_is_every_one_of_the_corpus_memory(zoo, tmp_path, kind):
    assert unregistered(with_each_corpus(zoo.model("llama", "genai-dml"), tmp_path, kind)) == set()


def test_and_of_that_for_speech(zoo, tmp_path):
    assert unregistered(with_each_corpus(zoo.model("whisper-even", "genai-fp16"), tmp_path, "terms")) == set()


class _Remainder(ngm_onnx.SplicePass):
    def splice(self, into):
        odd = into.op("Cast", into.op("Mod", into.recent_ids(1)[0], 2), to=ir.DataType.FLOAT)
        into.replace_logits(lambda logits: into.op("Add", logits, odd))


def test_one_that_is_not_would_show(zoo, tmp_path):
    path = ngm_onnx.transform(zoo.model("llama"), tmp_path / "out", passes=[_Remainder()]).model
    assert unregistered(path) == {("Mod", "INT64")}
