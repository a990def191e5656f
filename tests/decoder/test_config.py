"""Hosts must accept a config whose layer count was raised, and give the history its cache."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from transformers import AutoConfig

from ngm_onnx.decoder.config import with_more_layers
from ngm_onnx.decoder.files import ModelFiles
from tests.decoder.configs import raise_all
from tests.zoo import genai
from tests.zoo.cache import node_modules

BY_HAND = {
    "granite 4": (
        {
            "model_type": "granitemoehybrid",
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
        },
        3,
    ),
    "nemotron": ({"model_type": "nemotron_h", "layers_block_type": ["mamba", "attention", "mlp"]}, 3),
    "gemma 4": (
        {"model_type": "gemma4", "text_config": {"num_hidden_layers": 5, "num_kv_shared_layers": 2}},
        3,
    ),
    "openelm": ({"model_type": "openelm", "num_transformer_layers": 3}, 3),
    "moondream": (
        {"model_type": "moondream1", "phi_config": {"model_type": "phi", "num_hidden_layers": 3}},
        3,
    ),
    "janus": (
        {"model_type": "multi_modality", "language_config": {"model_type": "llama", "num_hidden_layers": 3}},
        3,
    ),
}
"""Configs as the Hub has them, and the number that the history's layer gets."""


def raised(folder, config, extra=1):
    (folder / "config.json").write_text(json.dumps(config))
    return with_more_layers(ModelFiles(folder / "model.onnx", folder), extra)["config.json"]


def new_caches(folder, pairs):
    """For each config before and after: the keys and values that transformers.js then makes as well."""
    (folder / "node_modules").symlink_to(node_modules())
    script = shutil.copy(Path(__file__).with_name("caches.mjs"), folder)
    request = re.sub(r"-?Infinity|NaN", "0", json.dumps(pairs))
    run = subprocess.run(["node", script], input=request, stdout=subprocess.PIPE, text=True, check=True)
    own = (
        [{n for n in names if re.fullmatch(r".*\d\.(decoder\.)?(key|value)", n)} for names in pair]
        for pair in json.loads(run.stdout)
    )
    return [sorted(after - before) if before else None for before, after in own]


@pytest.mark.parametrize("version", [4, 5])
def test_every_default_config_of_transformers(tmp_path, version):
    found = raise_all(tmp_path) if version == 4 else genai.call(raise_all, tmp_path)
    found.pop("fsmt")  # saving it writes the encoder's count into its decoder's section
    assert len(found) > 190 and {name: fault for name, (*_, fault) in found.items() if fault} == {}
    new = dict(zip(found, new_caches(tmp_path, [entry[:2] for entry in found.values()]), strict=True))
    known = {name: len(caches) for name, caches in new.items() if caches is not None}
    assert len(known) > 70 and {name: count for name, count in known.items() if count != 2} == {}


def test_transformers_js_looks_for_the_history_where_it_is(tmp_path):
    pairs = [(config, raised(tmp_path, config)) for config, _ in BY_HAND.values()]
    wanted = [[f"past_key_values.{n}.key", f"past_key_values.{n}.value"] for _, n in BY_HAND.values()]
    assert new_caches(tmp_path, pairs) == wanted


@pytest.mark.parametrize("model_type", ["gpt_neo", "gemma3n_text", "smollm3", "lfm2", "gpt2"])
def test_two_more_layers_and_a_list_of_ids_that_is_as_long_as_the_count(tmp_path, model_type):
    config = AutoConfig.for_model(model_type)
    config.eos_token_id = list(range(config.num_hidden_layers))
    changed = AutoConfig.for_model(**raised(tmp_path, json.loads(config.to_json_string()), 2))
    assert (changed.num_hidden_layers, changed.eos_token_id) == (
        config.num_hidden_layers + 2,
        config.eos_token_id,
    )


def test_an_old_t5_config_gets_a_count_for_its_decoder(tmp_path):
    config = {"model_type": "t5", "is_encoder_decoder": True, "num_layers": 6}
    assert raised(tmp_path, config) == config | {"num_decoder_layers": 7}
