"""What the tests of encoder-decoders share: a corpus, terms and sounds."""

import numpy as np

import ngm_onnx
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.runtime.encoder import Encoder

TEXT = "she takes metformin and atorvastatin at home, and he takes metoprolol and warfarin in the clinic"
TERMS = ["metformin", "Atorvastatin", "WARFARIN", "takes metoprolol", "HbA1c"]


def transformed(source, folder, output=None, **options):
    """With both a corpus and terms, unless one is given as None."""
    for name, text in (("corpus.txt", TEXT), ("terms.txt", "\n".join(TERMS))):
        if not (folder / name).exists():
            (folder / name).write_text(text)
    given = {"corpus": folder / "corpus.txt", "terms": folder / "terms.txt"} | options
    return ngm_onnx.transform(source, output or folder / "out", **given)


def heard(model, ids):
    """The logits after each of `ids`, for a source of noise."""
    encoded = Encoder(ModelFiles.find(model)).of_noise()
    return ngm_onnx.Runner(model).start(len(ids), encoded=encoded).step(np.array([ids]))[0]


def sound(seconds, seed=0, rate=16_000):
    """Tones that change four times a second."""
    pitches = np.random.default_rng(seed).uniform(100, 3000, int(4 * seconds)).repeat(rate // 4)
    return (0.3 * np.sin(2 * np.pi * pitches.cumsum() / rate)).astype(np.float32)
