"""The examples in docs/hosts.md, run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import ngm_onnx
from tests.parity import NGM, example_text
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

    assert printed.startswith(example_text(zoo).encode())
