"""The decoder's layer count and context length in the hosts' config files."""

from typing import Any

from ngm_onnx.decoder.files import ModelFiles, dig
from ngm_onnx.errors import NgmError

_CONFIGS = ("config.json", "genai_config.json")
_DECODER_SECTIONS = ("text_config", "decoder", "language_config", "llm_config", "phi_config")
_CONTEXT_KEYS = (
    *("context_length", "max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len"),
)
_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers")
_COUNT_KEYS_BESIDE_AN_ENCODER = ("decoder_layers", "num_decoder_layers", "decoder_num_hidden_layers")
_FULL_ATTENTION = ("full_attention", "attention", "global")
"""A list of layer types has one of these names for a layer that attends to every position."""
_NO_LAYERS_OWN = ("_id", "_ids", "_idxs", "_indices", "_tokens", "architectures")


def stated_layer_counts(files: ModelFiles) -> dict[str, int]:
    """What each config file says."""
    return {name: section[key] for name in _CONFIGS for section, key in _counts(files.config(name), name)[:1]}


def sharing_layers(files: ModelFiles) -> int:
    """How many of the last layers read an earlier layer's cache."""
    return _first_number(files, ["num_kv_shared_layers"]) or 0


def context_length(files: ModelFiles) -> int | None:
    """The most positions that the decoder is stated to take."""
    return _first_number(files, _CONTEXT_KEYS)


def source_kind(files: ModelFiles) -> str:
    """What an encoder-decoder's encoder takes: text, audio or image."""
    kinds = (
        files.config("config.json").get("model_type"),
        dig(files.config("genai_config.json"), "model", "type"),
    )
    if "whisper" in kinds or "sampling_rate" in (processor := files.config("preprocessor_config.json")):
        return "audio"
    return "image" if processor or "vision-encoder-decoder" in kinds else "text"


def with_more_layers(files: ModelFiles, extra: int) -> dict[str, dict[str, Any]]:
    """The config files as they must be for a host to carry `extra` more full-length cache layers."""
    configs = {name: config for name in _CONFIGS if _counts(config := files.config(name), name)}
    for name, config in configs.items():
        counts = _counts(config, name)
        for section, count in {id(section): (section, section[key]) for section, key in counts}.values():
            _extend_layer_lists(section, count, extra)
            _spare_from_window(section, count)
        for section, key in counts:
            section[key] += extra
    return configs


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that may describe the decoder, the likeliest first."""
    found = (dig(config, "model", "decoder"), *map(config.get, _DECODER_SECTIONS), config)
    return [section for section in found if isinstance(section, dict)]


def _first_number(files: ModelFiles, keys: Any) -> int | None:
    sections = (files.config("genai_config.json").get("model"), *_sections(files.config("config.json")))
    stated = (dig(section, key) for section in sections for key in keys)
    return next((number for number in stated if type(number) is int and number > 0), None)


def _counts(config: dict[str, Any], name: str) -> list[tuple[Any, str]]:
    if dig(config, "model", "decoder", "inputs", "cross_past_key_names"):
        return []  # GenAI finds the decoder's own cache in the graph, and sizes the encoder's by this count
    found = []
    for section in _sections(config):
        if section.get("is_encoder_decoder") and "num_layers" in section and "d_kv" in section:
            section["num_decoder_layers"] = section.get("num_decoder_layers") or section["num_layers"]  # T5
        own, usual = (
            [key for key in keys if isinstance(section.get(key), int | float | str)]
            for keys in (_COUNT_KEYS_BESIDE_AN_ENCODER, _COUNT_KEYS)
        )
        found += [(section, key) for key in own or usual]
    for section, key in found:
        if type(value := section[key]) is not int:
            raise NgmError(f"{name}: {key} must be a whole number, with no point or quotes, not {value!r}")
    return found


def _extend_layer_lists(section: dict[str, Any], count: int, extra: int) -> None:
    """transformers refuses a config whose per-layer lists are shorter than its layer count."""
    for key, entries in section.items():
        if isinstance(entries, list) and len(entries) == count > 0 and not key.endswith(_NO_LAYERS_OWN):
            entries += [_entry_for_history(key, entries)] * extra
    if isinstance(runs := section.get("attention_types"), list):  # GPT-Neo rebuilds its list from these
        runs.append([["global"], extra])
    if isinstance(attending := section.get("full_attn_idxs"), list):
        attending += range(count, count + extra)


def _entry_for_history(key: str, entries: list[Any]) -> Any:
    usual = {"layer_types": "full_attention", "attention_layers": "global"}.get(key, entries[-1])
    return next((kind for kind in _FULL_ATTENTION if kind in entries), usual)


def _spare_from_window(section: dict[str, Any], count: int) -> None:
    if isinstance(window := section.get("sliding_window"), dict):
        if window.get("slide_key_value_cache", True) or window.get("slide_inputs", True):
            raise NgmError("genai_config.json has the host slide the cache, which cuts the history")
        # With no list, GenAI makes every layer's buffer window-sized, the history's too.
        window["layers"] = window.get("layers") or list(range(count))
