"""The decoder's layer count and context length in the hosts' config files."""

from typing import Any

from ngm_onnx.decoder.files import ModelFiles, dig
from ngm_onnx.decoder.layer_count import add_layers, count_in
from ngm_onnx.errors import NgmError

_CONFIGS = ("config.json", "genai_config.json")
_DECODER_SECTIONS = (
    "text_config",
    "decoder",
    "decoder_config",
    "language_config",
    "llm_config",
    "vlm_config",
    "phi_config",
)
_CONTEXT_KEYS = (
    *("context_length", "max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len"),
)


def stated_layer_counts(files: ModelFiles) -> dict[str, int]:
    """What each config file says."""
    return {name: count for name in _CONFIGS for _, count in _counts(files.config(name), name)[:1]}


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
        for section, count in _counts(config, name):
            add_layers(section, count, extra)
            _spare_from_window(section, count)
    return configs


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that may describe the decoder, the likeliest first."""
    inner = (dig(config, "model", "decoder"), *map(config.get, _DECODER_SECTIONS))
    return [*(section for part in inner if isinstance(part, dict) for section in _sections(part)), config]


def _first_number(files: ModelFiles, keys: Any) -> int | None:
    sections = (files.config("genai_config.json").get("model"), *_sections(files.config("config.json")))
    stated = (dig(section, key) for section in sections for key in keys)
    return next((number for number in stated if type(number) is int and number > 0), None)


def _counts(config: dict[str, Any], name: str) -> list[tuple[dict[str, Any], int]]:
    if dig(config, "model", "decoder", "inputs", "cross_past_key_names"):
        return []  # GenAI finds the decoder's own cache in the graph, and sizes the encoder's by this count
    counts = ((section, count_in(section, name)) for section in _sections(config))
    return [(section, count) for section, count in counts if count is not None]


def _spare_from_window(section: dict[str, Any], count: int) -> None:
    if isinstance(window := section.get("sliding_window"), dict):
        if window.get("slide_key_value_cache", True) or window.get("slide_inputs", True):
            raise NgmError("genai_config.json has the host slide the cache, which cuts the history")
        # With no list, GenAI makes every layer's buffer window-sized, the history's too.
        window["layers"] = window.get("layers") or list(range(count))
