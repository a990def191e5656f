"""The layer count and the context length in the hosts' config files."""

from typing import Any

from ngm_onnx.decoder.files import ModelFiles, dig
from ngm_onnx.errors import NgmError

_CONFIGS = ("config.json", "genai_config.json")
_CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")
_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def stated_layer_counts(files: ModelFiles) -> dict[str, int]:
    """What each config file says."""
    return {name: section[key] for name in _CONFIGS for section, key in _counts(files.config(name))[:1]}


def context_length(files: ModelFiles) -> int | None:
    """The most positions that the model is stated to take."""
    config = files.config("config.json")
    sections = (files.config("genai_config.json").get("model"), config.get("text_config"), config)
    stated = (dig(section, key) for section in sections for key in _CONTEXT_KEYS)
    return next((length for length in stated if type(length) is int and length > 0), None)


def with_more_layers(files: ModelFiles, extra: int) -> dict[str, dict[str, Any]]:
    """The config files as they must be for a host to carry `extra` more full-length cache layers."""
    configs = {name: config for name in _CONFIGS if _counts(config := files.config(name))}
    for config in configs.values():
        for section, key in _counts(config):
            count = section[key]
            section[key] += extra
            _extend_layer_lists(section, count, extra)
            if isinstance(window := section.get("sliding_window"), dict):
                if window.get("slide_key_value_cache", True) or window.get("slide_inputs", True):
                    raise NgmError("genai_config.json has the host slide the cache, which cuts the history")
                # With no list, GenAI makes every layer's buffer window-sized, the history's too.
                window["layers"] = window.get("layers") or list(range(count))
    return configs


def _counts(config: dict[str, Any]) -> list[tuple[Any, str]]:
    sections = (dig(config, "model", "decoder"), config.get("text_config"), config)
    return [(s, key) for s in sections for key in _COUNT_KEYS if type(dig(s, key)) is int]


def _extend_layer_lists(section: dict[str, Any], count: int, extra: int) -> None:
    """transformers refuses a config whose per-layer lists are shorter than its layer count."""
    for key in ("layer_types", "no_rope_layers"):
        if isinstance(entries := section.get(key), list) and len(entries) == count > 0:
            entries += ["full_attention" if key == "layer_types" else entries[-1]] * extra
    if isinstance(attending := section.get("full_attn_idxs"), list):
        attending += range(count, count + extra)
