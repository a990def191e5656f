"""A damaged graph is refused with a message, or else still makes sense. It never causes a traceback."""

import json
import random

import numpy as np
import pytest

import ngm_onnx
from ngm_onnx import NgmError
from ngm_onnx.decoder.hooks import remove_memory
from tests.parity import IDS, NGM
from tests.zoo.architectures import LAYERS


def damaged(content, rng):
    at = rng.randrange(len(content))
    match rng.randrange(4):
        case 0:
            return content[:at]
        case 1:
            return content[:at] + content[at + rng.randint(1, 200) :]
        case _:  # flipped bits mostly keep the file parseable, and so reach the finder
            changed = bytearray(content)
            for _ in range(rng.randint(1, 3)):
                changed[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
            return bytes(changed)


def logits(model, edit=None):
    return ngm_onnx.Runner(model, edit=edit).start(len(IDS)).step(np.array([IDS]))


def assert_makes_sense(base, base_logits, done):
    config = json.loads((done.folder / "genai_config.json").read_text())
    wanted = json.loads(base.with_name("genai_config.json").read_text())
    decoder = wanted.get("model", {}).get("decoder", {})
    if "num_hidden_layers" in decoder:  # the damage may have renamed a key
        decoder["num_hidden_layers"] = LAYERS + 1
    assert config == wanted
    np.testing.assert_array_equal(logits(done.model, remove_memory), base_logits)
    with_memory = logits(done.model)
    if np.isfinite(base_logits).all():
        assert np.isfinite(with_memory).all()
        assert np.abs(with_memory - base_logits).max() > 0.1


@pytest.mark.parametrize("name", ["model.onnx", "genai_config.json"])
def test_damaged_files(zoo, tmp_path, name):
    graph, rng, refusals = zoo.copy("llama", "genai-int4", tmp_path / "source"), random.Random(0), 0
    checked = 0
    content = graph.with_name(name).read_bytes()
    for _ in range(150):
        graph.with_name(name).write_bytes(damaged(content, rng))
        try:
            ngm_onnx.inspect(graph)
            done = ngm_onnx.transform(graph, tmp_path / "out", force=True, **NGM)
        except NgmError:
            refusals += 1
            continue
        try:
            base_logits = logits(graph)
        except NgmError:  # only the runtime sees the damage
            continue
        assert_makes_sense(graph, base_logits, done)
        checked += 1
    assert refusals > 50
    assert checked >= 10
