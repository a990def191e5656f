"""The examples in docs/hosts.md, run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import ngm_onnx
from tests.parity import NGM, expected
from tests.zoo.cache import node_modules

PAGE = Path(__file__).parents[2] / "docs/hosts.md"
FORM_OF_HOST = {
    "InferenceSession": "optimum",
    "Optimum": "optimum",
    "onnxruntime-genai": "genai-fp32",
    "transformers.js": "transformers-js",
}
EXAMPLES = re.findall(r"^### (\S+)\n.*?^```(\w+)\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("host", FORM_OF_HOST)
def test_example(zoo, tmp_path, host):
    ((language, code),) = [example[1:] for example in EXAMPLES if example[0] == host]
    ngm_onnx.transform(zoo.model("qwen2", FORM_OF_HOST[host]), tmp_path / "model-ngm", **NGM)
    command = [sys.executable, "-c", f"import sys; sys.modules['ngm_onnx'] = None\n{code}"]
    if language == "js":
        (tmp_path / "node_modules").symlink_to(node_modules())
        command = ["node", "--input-type=module", "--eval", code]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout

    tokenizer = Tokenizer.from_file(str(zoo.checkpoint("qwen2") / "tokenizer.json"))
    texts = []
    for which in (0, 1):  # with the memory and without
        ids = tokenizer.encode("The cat sat on the").ids
        for _ in range(12):
            ids.append(int(expected("qwen2", ids)[which, -1].argmax()))
        # A random model soon emits a stray byte, which each host shows in its own way.
        texts.append(tokenizer.decode(ids).partition("\N{REPLACEMENT CHARACTER}")[0].encode())
    assert any(ours != base for ours, base in zip(*texts, strict=False))
    assert printed.startswith(texts[0])
