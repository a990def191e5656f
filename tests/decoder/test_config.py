"""transformers must accept a config whose layer count was raised."""

import json

import pytest
from transformers import AutoConfig

from ngm_onnx.decoder.config import with_more_layers
from ngm_onnx.decoder.files import ModelFiles


@pytest.mark.parametrize("model_type", ["gpt_neo", "gemma3_text", "smollm3", "lfm2", "gpt2"])
def test_per_layer_lists_grow_with_the_count(tmp_path, model_type):
    config = AutoConfig.for_model(model_type)
    config.eos_token_id = list(range(config.num_hidden_layers))
    config.save_pretrained(tmp_path)
    changed = with_more_layers(ModelFiles(tmp_path / "model.onnx", tmp_path), 2)["config.json"]
    (tmp_path / "config.json").write_text(json.dumps(changed))
    raised = AutoConfig.from_pretrained(tmp_path)
    assert (raised.num_hidden_layers, raised.eos_token_id) == (
        config.num_hidden_layers + 2,
        config.eos_token_id,
    )
