"""A mistake in a user's pass is refused, and not written as a model that fails later."""

import pytest
from onnxscript import FLOAT, opset20, script

import ngm_onnx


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
