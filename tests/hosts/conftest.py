import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.parity import FP32, assert_parity, expected
from tests.worker import Worker
from tests.zoo.cache import node_modules


@pytest.fixture(scope="session")
def app():
    """Calls a function of `apps` in another process, where importing ngm_onnx fails."""
    return Worker(prelude="import sys; sys.modules['ngm_onnx'] = None")


@pytest.fixture(scope="session")
def check():
    """Holds an app's (context, logits) pairs against the reference. Beam search reports log-probabilities."""

    def check(model, seen, tolerance=FP32, normalised=False):
        after = {}  # one run of the reference serves every prefix of its context
        for context in sorted((tuple(context) for context, _ in seen), key=len, reverse=True):
            if context not in after:
                logits = expected(model, list(context))
                after |= {context[: t + 1]: logits[:, t] for t in range(len(context))}
        wanted = np.stack([after[tuple(context)] for context, _ in seen], axis=1)
        if normalised:
            wanted -= np.logaddexp.reduce(wanted, axis=-1, keepdims=True)
        assert_parity(np.array([logits for _, logits in seen]), wanted, tolerance)

    return check


@pytest.fixture
def generate(tmp_path):
    """Runs transformers.js under Node."""
    (tmp_path / "node_modules").symlink_to(node_modules())
    script = shutil.copy(Path(__file__).with_name("app.mjs"), tmp_path)

    def generate(folder, rows, **options):
        request = json.dumps({"folder": str(folder), "rows": rows, "options": options})
        return json.loads(
            subprocess.run(["node", script, request], stdout=subprocess.PIPE, check=True).stdout
        )

    return generate
