"""A damaged graph is refused with a message, or else still makes sense. It never causes a traceback."""

import random

import pytest

import ngm_onnx
from ngm_onnx import NgmError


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


@pytest.mark.parametrize("name", ["model.onnx", "genai_config.json"])
def test_damaged_files(zoo, tmp_path, name):
    graph, rng, refusals = zoo.copy("llama", "genai-int4", tmp_path / "source"), random.Random(0), 0
    content = graph.with_name(name).read_bytes()
    for _ in range(150):
        graph.with_name(name).write_bytes(damaged(content, rng))
        try:
            ngm_onnx.inspect(graph)
            ngm_onnx.transform(graph, tmp_path / "out", force=True)
        except NgmError:
            refusals += 1
    assert refusals > 50
