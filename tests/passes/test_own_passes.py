"""A user's pass works however the model is run, and a mistake in it is refused."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnxscript import FLOAT, opset20, script

import ngm_onnx
from ngm_onnx.measure import reference
from tests.driver import Driver
from tests.parity import IDS, ROWS, assert_parity, expected, pytorch
from tests.zoo.architectures import VOCABULARY, WIDTH


@script()
def doubled(h: FLOAT) -> FLOAT:
    return opset20.Mul(h, 2)


@script()
def gelu(h: FLOAT) -> FLOAT:
    return opset20.Gelu(h)


class Own(ngm_onnx.SplicePass):
    def __init__(self, term=None, change=None):
        self.term, self.change = term, change

    def splice(self, into):
        if self.term:
            into.add_to_stream(1, lambda h: self.term(into, h))
        if self.change:
            into.replace_logits(lambda logits: self.change(into, logits))


def last_embedding(into):
    return into.op("Squeeze", into.recent_embeddings(1)[0], [2])


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        (Own(lambda into, h: into.call(doubled, h)), r"doubled/Mul.*inconsistent type tensor\(int64\)"),
        (Own(lambda into, h: into.call(doubled, h, 2.0)), "doubled takes 1 inputs, not 2"),
        (Own(lambda into, h: into.call(gelu, h)), "no operator Gelu at the model's opset"),
        (Own(lambda into, h: into.op("Rellu", h)), "no operator Rellu"),
        (Own(lambda into, h: into.op("Mul", h, last_embedding(into))), "Mul.*Incompatible dimensions"),
        (Own(lambda into, h: into.op("Mul", h, [1.0, 2.0])), "Mul.*Incompatible dimensions"),
        (Own(lambda into, h: into.op("Slice", h, [0], [1], [2])), r"\[15, 1, 1\], and must be .*15, 1, 64"),
        (Own(lambda into, h: into.op("Greater", h, 0.0)), "is BOOL .* must be FLOAT"),
        (Own(lambda into, h: None), "must return one value"),
        (Own(change=lambda into, logits: into.op("Mul", 2.0, logits)), "logits as its first input"),
        (Own(change=lambda into, logits: logits), "logits as its first input"),
        (Own(change=lambda into, logits: into.op("Gather", logits, [0], axis=2)), r"\[3, 5, 1\], and must"),
    ],
)
def test_a_mistake_is_refused(zoo, tmp_path, mistake, reason):
    with pytest.raises(ngm_onnx.NgmError, match=reason):
        ngm_onnx.transform(zoo.model("llama"), tmp_path / "out", passes=[mistake])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", ["optimum-fp16", "optimum-merged", "genai-int4", "genai-last-logits"])
def test_a_pass_that_reads_the_stream_and_changes_the_logits(zoo, tmp_path, form):
    own = Own(
        lambda into, h: into.op("Mul", h, into.op("Reshape", last_embedding(into), into.op("Shape", h))),
        lambda into, logits: into.op("Add", logits, into.op("Tanh", logits)),
    )
    done = ngm_onnx.transform(zoo.model("llama", form), tmp_path / "out", passes=[own])
    assert ngm_onnx.verify(done.folder, runtimes=["cpu"]).passed


class NoStutter(ngm_onnx.SplicePass):
    """Three ways to lower the last token's logit by 5, of which one also feeds the stream."""

    def __init__(self, way):
        self.way = way

    def splice(self, into):
        last, _ = into.recent_ids(1)
        is_last = into.op("Cast", into.op("Equal", last, np.arange(VOCABULARY)), to=ir.DataType.FLOAT)
        term = into.op("Mul", is_last, -5.0)
        if self.way == "shared":
            nothing = into.op(
                "Reshape", into.op("MatMul", term, np.zeros((VOCABULARY, WIDTH))), [-1, 1, WIDTH]
            )
            into.add_to_stream(0, lambda h: nothing)

        def change(logits):
            if self.way != "scatter":
                return into.op("Add", logits, term)
            lowered = into.op("Sub", into.op("GatherElements", logits, last, axis=2), 5.0)
            return into.op("ScatterElements", logits, last, lowered, axis=2)

        into.replace_logits(change)


def assert_last_logits(path, side, wanted):
    """Of a padded batch, with logits computed only at each row's end."""
    mask = np.arange(len(ROWS[0])) < np.array([[len(row)] for row in ROWS])
    mask = mask[:, ::-1] if side == "left" else mask
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(ROWS)
    logits = ngm_onnx.Runner(path).start(16, len(ROWS)).step(tokens, mask, keep=1)
    assert_parity(logits[:, 0], np.stack([wanted(row)[:, -1] for row in ROWS], axis=1))


def less_stutter(ids):
    base = expected("llama", ids)[1]
    return np.stack([base - 5 * np.eye(VOCABULARY)[ids], base])


@pytest.mark.parametrize("way", ["scatter", "add", "shared"])
@pytest.mark.parametrize("form", ["optimum", "optimum-merged", "genai-fp32", "genai-last-logits"])
def test_logits_are_cut_to_the_last_position_whatever_the_pass(zoo, tmp_path, form, way):
    passes = [NoStutter(way), Own(change=lambda into, logits: into.op("Add", logits, 0.0))]
    path = ngm_onnx.transform(zoo.model("llama", form), tmp_path / "out", ngm=False, passes=passes).model
    assert ngm_onnx.Runner(path).selects_positions
    assert_last_logits(path, "right" if "genai" in form else "left", less_stutter)
    in_a_host = Driver(path).logits([IDS])[0]
    assert_parity(in_a_host, less_stutter(IDS)[:, -len(in_a_host) :])


def test_a_pass_whose_names_are_gone_gets_all_positions(zoo, tmp_path):
    source, passes = zoo.model("llama", "genai-fp32"), [NoStutter("add")]
    model = ir.load(path := ngm_onnx.transform(source, tmp_path / "out", ngm=False, passes=passes).model)
    for number, node in enumerate(model.graph):
        node.name = f"node {number}"
    ir.save(model, path)
    assert_last_logits(path, "right", less_stutter)


class StreamIntoLogits(ngm_onnx.SplicePass):
    def splice(self, into):
        streams = []
        into.add_to_stream(1, lambda h: streams.append(h) or into.op("Mul", h, 0.0))
        term = into.op("MatMul", streams[0], np.eye(WIDTH, VOCABULARY))
        into.replace_logits(
            lambda logits: into.op("Add", logits, into.op("Reshape", term, into.op("Shape", logits)))
        )


@pytest.mark.parametrize("form", ["genai-fp32", "genai-last-logits"])
def test_the_stream_is_cut_too(zoo, tmp_path, form):
    def wanted(ids):
        base = reference.run(pytorch("llama"), ids, hidden_states=True)
        return np.stack([base.logits + base.hidden_states[1] @ torch.eye(WIDTH, VOCABULARY), base.logits])

    source, passes = zoo.model("llama", form), [StreamIntoLogits()]
    runner = ngm_onnx.Runner(ngm_onnx.transform(source, tmp_path / "out", ngm=False, passes=passes).model)
    assert_parity(runner.start(len(IDS)).step(np.array([IDS]), keep=1)[0], wanted(IDS)[:, -1:])
