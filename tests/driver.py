"""A plain InferenceSession loop that knows nothing of ngm_onnx, to drive any decoder in the zoo."""

import json
from pathlib import Path

import numpy as np
import onnxruntime

_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


class Driver:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.path = Path(path)
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.inputs = {value.name: value for value in self.session.get_inputs()}
        self.outputs = [value.name for value in self.session.get_outputs()]

    def logits(self, rows, mask=None, chunks=None):
        """Logits for a batch of ids or of embeddings, fed in steps of `chunks` tokens."""
        rows = np.asarray(rows)
        mask = np.ones(rows.shape[:2], np.int64) if mask is None else np.asarray(mask)
        cache, parts, start = self.empty_cache(len(rows)), [], 0
        for end in np.cumsum(chunks or [rows.shape[1]]):
            logits, cache = self.step(rows[:, start:end], mask[:, :end], cache)
            parts.append(logits)
            start = end
        return np.concatenate(parts, axis=1)

    def step(self, rows, mask, cache):
        outputs = dict(zip(self.outputs, self.session.run(None, self.feeds(rows, mask, cache)), strict=True))
        return outputs["logits"], {name: outputs["present." + name.partition(".")[2]] for name in cache}

    def feeds(self, rows, mask, cache):
        rows, mask = np.asarray(rows), np.asarray(mask)
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -rows.shape[1] :]
        if "position_ids" in self.inputs and len(self.inputs["position_ids"].shape) == 3:
            positions = np.stack([positions] * 3)
        offered = cache | {
            "input_ids": rows,
            "inputs_embeds": rows,
            "attention_mask": mask,
            "position_ids": positions,
            "num_logits_to_keep": 0,
            "use_cache_branch": [mask.shape[1] > rows.shape[1]],
        }
        return {name: np.asarray(offered[name], _DTYPES.get(v.type, bool)) for name, v in self.inputs.items()}

    def empty_cache(self, batch):
        past = {name: value for name, value in self.inputs.items() if name.startswith("past")}
        return {
            name: np.zeros([batch, *map(self._size, value.shape[1:])], _DTYPES[value.type])
            for name, value in past.items()
        }

    def _size(self, dimension):
        if dimension == "kv_cache_dim":
            config = json.loads((self.path.parent / "genai_config.json").read_text())
            return config["model"]["decoder"]["head_size"]
        return dimension if isinstance(dimension, int) else 0
