"""The decoder's number of layers in one section of a config, and all else there that has to follow it."""

from typing import Any

from ngm_onnx.errors import NgmError

_KEYS_BESIDE_AN_ENCODER = ("decoder_layers", "num_decoder_layers", "decoder_num_hidden_layers")
_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers", "layers")
_LISTS_OF_KINDS = ("layer_types", "layers_block_type")
_NOT_BY_LAYER = ("_id", "_ids", "_idxs", "_indices", "_tokens", "architectures")
_FULL_ATTENTION = ("full_attention", "attention", "global")
_BESIDE_FULL_ATTENTION = {"sliding_attention", "chunked_attention", "linear_attention", "conv"}


def count_in(section: dict[str, Any], file: str) -> int | None:
    counts = [section[key] for key in _count_keys(section)]
    for key, value in zip(_count_keys(section), counts, strict=True):
        if type(value) is not int:
            raise NgmError(f"{file}: {key} must be a whole number, with no point or quotes, not {value!r}")
    counts += [len(section[key]) for key in _LISTS_OF_KINDS if isinstance(section.get(key), list)]
    return counts[0] // _entries_a_layer(section) if counts else None


def add_layers(section: dict[str, Any], count: int, extra: int) -> None:
    """Layers that attend to every position. transformers refuses a config whose parts do not agree."""
    each, keys = _entries_a_layer(section), _count_keys(section)
    if section.get("is_encoder_decoder") and keys == ["num_layers"]:  # T5's, which the encoder has too
        section["num_decoder_layers"], keys = count, ["num_decoder_layers"]
    stages = [
        key for key in section if key.endswith("_layers") and key not in keys and type(section[key]) is int
    ]
    if (
        len(stages) > 2 and sum(section[key] for key in stages) == count * each
    ):  # each has a part of the layers
        keys.append(stages[-1])
    for key in keys:
        section[key] += extra * each
    kinds: list[Any] = next(
        (section[key] for key in _LISTS_OF_KINDS if isinstance(section.get(key), list)), []
    )
    kind = _plainest_attention(kinds)
    like = max((at for at, other in enumerate(kinds[::each]) if other == kind), default=count - 1)
    for new in range(count, count + extra):
        _copy_layer(section, like, new, each)
    if isinstance(pattern := section.get("hybrid_override_pattern"), str):
        section["hybrid_override_pattern"] = pattern + "*" * extra
    if isinstance(runs := section.get("attention_types"), list):  # GPT-Neo rebuilds its list from these
        runs.append([["global"], extra])
    if isinstance(attending := section.get("full_attn_idxs"), list):
        attending += range(count, count + extra)


def _count_keys(section: dict[str, Any]) -> list[str]:
    own, usual = (
        [key for key in keys if isinstance(section.get(key), int | float | str)]
        for keys in (_KEYS_BESIDE_AN_ENCODER, _KEYS)
    )
    return own or usual


def _entries_a_layer(section: dict[str, Any]) -> int:
    """Some configs count a layer's attention and its feed-forward block apart."""
    kinds = section.get("layer_types")
    return 2 if isinstance(kinds, list) and kinds[1::2] and kinds[1::2] == ["mlp"] * (len(kinds) // 2) else 1


def _copy_layer(section: dict[str, Any], like: int, new: int, each: int) -> None:
    """In every list that has an entry for each layer, and every table that has some."""
    for key, entries in section.items():
        if isinstance(entries, list) and len(entries) == new * each > 0 and not key.endswith(_NOT_BY_LAYER):
            copied = entries[like * each : (like + 1) * each]
            if key in (*_LISTS_OF_KINDS, "attention_layers"):
                copied[0] = _plainest_attention(entries)
            entries += [new] if key.endswith("_layers") and copied == [like] else copied  # it names itself
        elif key.startswith("per_layer") and isinstance(entries, dict):
            entries |= {str(new): entries[at] for at in entries if at.isdecimal() and int(at) == like}


def _plainest_attention(kinds: list[Any]) -> Any:
    """Of the kinds of layer that the model has a name for."""
    if known := [kind for kind in _FULL_ATTENTION if kind in kinds]:
        return known[0]
    if "mamba" in kinds:
        return "attention"
    if all(str(kind) in _BESIDE_FULL_ATTENTION for kind in kinds):
        return "full_attention"
    return "sliding_attention" if "sliding_attention" in kinds else kinds[-1]
