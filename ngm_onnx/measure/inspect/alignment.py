"""`inspect --text`: how a model's stream lies towards the n-gram vectors, layer by layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.measure.probe import Insides, Probe
from ngm_onnx.measure.windows import Texts, sample_windows
from ngm_onnx.passes.settings import NgmSettings
from ngm_onnx.progress import progress
from ngm_onnx.text.tokens import load_tokenizer

_WINDOW, _MAP_TOKENS = 256, 28


@dataclass(frozen=True)
class Alignment:
    """Means over tokens, for every layer of the base model. Lists of lists are [size][layer]."""

    settings: NgmSettings
    """The model's own, or the default."""
    tokens: int
    cosine: list[list[float]]
    shuffled_cosine: list[list[float]]
    """With the n-gram vector of another position."""
    random_cosine: list[list[float]]
    gate_open: list[list[float]]
    injection: list[float]
    """The length of what NGM would add after that layer, over the stream's."""
    map_tokens: list[str]
    maps: dict[int, list[list[float]]]
    """For the first and last chosen layer, cos(h[i], g[j]) as [i][j], with g of the smallest size."""


def alignment(
    model: StrPath,
    texts: Texts,
    *,
    fields: Sequence[str] | None = None,
    max_tokens: int = 2_000,
    device: str = "cpu",
) -> Alignment:
    """Read the stream, the n-gram vectors and the gates out of the running graph."""
    files = ModelFiles.find(model)
    windows = sample_windows(model, texts, fields, window=_WINDOW, max_tokens=max_tokens).windows
    if not (windows := sorted((ids for ids in windows if len(ids) > 2), key=len, reverse=True)):
        raise NgmError("the text has no document of 3 tokens or more")
    memory = Memory.of(files.load())
    settings = NgmSettings(**(memory and memory.ngm) or {})
    probe, rng = Probe(model, settings, device), np.random.default_rng(0)
    layers = settings.layers_of(probe.num_layers)
    parts = [_per_token(probe.look(ids), settings.scale, rng) for ids in progress("windows", windows)]
    means: dict[str, Any] = {
        name: np.concatenate([part[name] for part in parts], axis=1).mean(1).T.tolist() for name in parts[0]
    }
    shown, decode = windows[0][:_MAP_TOKENS], load_tokenizer(files.folder).decode
    g, h, _ = probe.look(shown)
    return Alignment(
        replace(settings, layers=layers),
        sum(len(ids) - 1 for ids in windows),
        map_tokens=[decode([token], skip_special_tokens=False) for token in shown.tolist()],
        maps={layer: (_unit(h[layer]) @ _unit(g[:, 0]).T).tolist() for layer in (layers[0], layers[-1])},
        **means,
    )


def _per_token(seen: Insides, scale: float, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """[layer, position, ...]. The first position is left out: its stream is far longer than any other."""
    h, g = _unit(seen.h[:, 1:]), seen.g[1:]
    compared = {
        "cosine": g,
        "shuffled_cosine": np.roll(g, len(g) // 2, axis=0),
        "random_cosine": rng.standard_normal(g.shape, np.float32),
    }
    return {name: np.einsum("lpe,pne->lpn", h, _unit(vectors)) for name, vectors in compared.items()} | {
        "gate_open": seen.gates[:, 1:] != 0,
        "injection": abs(scale) * seen.relative_terms()[:, 1:],
    }


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
