"""The layer count and the context length in the hosts' config files."""

from typing import Any

from ngm_onnx.decoder.files import ModelFiles, dig
from ngm_onnx.errors import NgmError

_CONFIGS = ("config.json", "genai_config.json")
_CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")
_FULL_ATTENTION = {"layer_types": "full_attention", "attention_layers": "global"}
_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def stated_layer_counts(files: ModelFiles) -> dict[str, int]:
    """What each config file says."""
    return {name: section[key] for name in _CONFIGS for section, key in _counts(files.config(name), name)[:1]}


def context_length(files: ModelFiles) -> int | None:
    """The most positions that the model is stated to take."""
    config = files.config("config.json")
    sections = (files.config("genai_config.json").get("model"), config.get("text_config"), config)
    stated = (dig(section, key) for section in sections for key in _CONTEXT_KEYS)
    return next((length for length in stated if type(length) is int and length > 0), None)


def with_more_layers(files: ModelFiles, extra: int) -> dict[str, dict[str, Any]]:
    """The config files as they must be for a host to carry `extra` more full-length cache layers."""
    configs = {name: config for name in _CONFIGS if _counts(config := files.config(name), name)}
    for name, config in configs.items():
        for section, key in _counts(config, name):
            count = section[key]
            section[key] += extra
            _extend_layer_lists(section, count, extra)
            if isinstance(window := section.get("sliding_window"), dict):
                if window.get("slide_key_value_cache", True) or window.get("slide_inputs", True):
                    raise NgmError("genai_config.json has the host slide the cache, which cuts the history")
                # With no list, GenAI makes every layer's buffer window-sized, the history's too.
                window["layers"] = window.get("layers") or list(range(count))
    return configs


def _counts(config: dict[str, Any], name: str) -> list[tuple[Any, str]]:
    sections = (dig(config, "model", "decoder"), config.get("text_config"), config)
    found = [(s, key) for s in sections for key in _COUNT_KEYS if isinstance(dig(s, key), int | float | str)]
    for section, key in found:
        if type(value := dig(section, key)) is not int:
            raise NgmError(f"{name}: {key} must be a whole number, with no point or quotes, not {value!r}")
    return found


def _extend_layer_lists(section: dict[str, Any], count: int, extra: int) -> None:
    """transformers refuses a config whose per-layer lists are shorter than its layer count."""
    for key, entries in section.items():
        if (
            "layer" in key
            and not key.endswith(("_ids", "_idxs", "_indices"))
            and isinstance(entries, list)
            and len(entries) == count > 0
        ):
            entries += [_FULL_ATTENTION.get(key, entries[-1])] * extra
    if isinstance(runs := section.get("attention_types"), list):  # GPT-Neo rebuilds its list from these
        runs.append([["global"], extra])
    if isinstance(attending := section.get("full_attn_idxs"), list):
        attending += range(count, count + extra)
