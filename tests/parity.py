"""What the parity tests share: the settings, the inputs, the reference's logits and the comparison."""

import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy import special
from tokenizers import Tokenizer

import ngm_onnx
from ngm_onnx.measure import reference
from tests import zoo
from tests.driver import Driver
from tests.zoo import quantised

# At the default scale, a model with no memory at all would pass.
NGM = {"layers": [0, 2, 3], "ngrams": [2, 3], "scale": 6.0, "gate": "relu"}
FP32, FP16 = 5e-4, 4e-2  # tolerances, on logits that span about ±10

# Longer than the sliding windows and the largest n-gram. It has the padding's id as a real token, and the
# ids on both sides of 256.
IDS = [311, 0, 45, 255, 256, 511, 45, 255, 7, 130, 130, 402, 88, 19, 257, 333, 64, 470, 3, 201]
ROWS = [IDS[:9], IDS[9:10], IDS[10:15]]

log_softmax = partial(special.log_softmax, axis=-1)


def transformed(source, folder, **settings):
    """The path of `source` with NGM, written to a new folder inside `folder`."""
    output = Path(tempfile.mkdtemp(dir=folder), "ngm")
    return Path(ngm_onnx.transform(source, output, **NGM | settings).model)


def with_each_corpus(source, folder, kind):
    """The path of `source` with both memories, and a scorer of this kind: network, neighbours or mixture.

    For the kind terms, it is a network with a list of terms beside it.
    """
    documents = [("text", np.random.default_rng(0).zipf(1.3, 5000) % 500)]
    index = ngm_onnx.build_index_from_ids(documents, source, folder / "index")
    recipe = ngm_onnx.Recipe(corpus=ngm_onnx.CorpusWeights() if kind == "mixture" else None)
    options = {"corpus": index.path, "recipe": recipe, "neighbours": kind == "neighbours"}
    if kind == "terms":
        (terms := folder / "terms.txt").write_text("metformin\nwarfarin")
        options["terms"] = terms
    return ngm_onnx.transform(source, folder / "ngm", **options).model


def without_rounded_activations(arch, source, folder):
    """A quantised file with NGM, and the PyTorch model that computes the same to fp32 precision."""
    path = transformed(source, folder)
    quantised.stop_rounding_activations(path)
    return path, quantised.dequantise(reference.load(zoo.checkpoint(arch)), source)


@cache
def pytorch(arch):
    return reference.load(zoo.checkpoint(arch))


def expected(model, inputs, **settings):
    """The reference's logits with NGM and without, for a PyTorch model or its name in the zoo."""
    if isinstance(model, str):
        if model in zoo.NEEDS_TRANSFORMERS_5:
            return zoo.genai.call(_expected, model, inputs, settings)
        model = pytorch(model)
    return np.stack(
        [reference.run(model, inputs, **NGM | settings | off).logits for off in ({}, {"scale": 0})]
    )


def assert_parity(actual, with_and_without, tolerance=FP32):
    """`actual` has the reference's values, and the memory moved those by 100 times the tolerance."""
    wanted, base = with_and_without
    effect = np.abs(wanted - base).max()
    assert effect >= 100 * tolerance, f"an effect of {effect} proves too little"
    assert np.shape(actual) == wanted.shape
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance, equal_nan=False)


def assert_parity_however_fed(path, inputs, with_and_without, tolerance=FP32):
    """In one pass and, given a cache, in uneven chunks and token by token from a one-token prompt."""
    graph = Driver(path)
    cached = [[3, 1, 7, 2, len(inputs) - 13], [1] * len(inputs)] if graph.empty_cache(1) else []
    for chunks in [None, *cached]:
        assert_parity(graph.logits([inputs], chunks=chunks)[0], with_and_without, tolerance)


def _expected(arch, inputs, settings):
    return expected(pytorch(arch), inputs, **settings)


def example_text(zoo):
    """How the docs' examples must start with the memory, which the base would continue otherwise."""
    tokenizer = Tokenizer.from_file(str(zoo.checkpoint("qwen2") / "tokenizer.json"))
    texts = []
    for which in (0, 1):  # with the memory and without
        ids = tokenizer.encode("The cat sat on the").ids
        for _ in range(12):
            ids.append(int(expected("qwen2", ids)[which, -1].argmax()))
        # A random model soon emits a stray byte, which each host shows in its own way.
        texts.append(tokenizer.decode(ids).partition("\N{REPLACEMENT CHARACTER}")[0])
    assert any(ours != base for ours, base in zip(*texts, strict=False))
    return texts[0]
