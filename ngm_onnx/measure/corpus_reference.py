"""What a model with a corpus or terms must give, worked out one position at a time.

From the model it takes only the recorded weights and terms, the corpus's tokens, the neighbours' keys, and
how each id is spelled.
"""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.memory import Memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.measure.scorer_reference import SEPARATOR, WINDOW, mixture, network
from ngm_onnx.passes.terms import weights as term_weights
from ngm_onnx.text.tokens import encode, load_tokenizer


def mix(
    model: StrPath, ids: np.ndarray, base_logits: np.ndarray, states: np.ndarray | None = None
) -> np.ndarray:
    """The [position, token] log-probabilities that a model with a corpus must give for one sequence.

    With neighbours, it also needs the model's final `states`.
    """
    tables, memory = _stored(model)
    log_p = log_softmax(np.asarray(base_logits, np.float64), axis=-1)
    for t in range(len(ids)):
        if memory.corpus:
            state = states[t] if states is not None and memory.corpus.get("neighbours") else None
            _add(log_p[t], _corpus_boosts(tables, memory.corpus, ids[: t + 1], np.exp(log_p[t]), state))
        if memory.terms:
            _add(log_p[t], _term_boosts(model, memory.terms, _recent(tables, ids[: t + 1], 64)))
    return log_softmax(log_p, axis=-1)


def sample_ids(model: StrPath, length: int) -> np.ndarray:
    """Two stretches of the corpus, so that matches grow, break off and grow again; some terms; some marks."""
    tables, memory = _stored(model)
    text = tables.get("tokens", np.arange(length))
    text = text[text != SEPARATOR]
    starts = np.repeat([len(text) // 3, len(text) * 2 // 3], [length - length // 4, length // 4])
    ids = text.take(starts + np.arange(length), mode="wrap").astype(np.int64)
    if memory.terms:
        said = " " + " ".join(memory.terms["terms"][:: max(len(memory.terms["terms"]) // 4, 1)])
        said_ids = encode(load_tokenizer(ModelFiles.find(model).folder), said)[: length // 3]
        ids[1 : 1 + len(said_ids)] = said_ids
    if "half_squares" in tables:  # a decoder that is given embeddings tells only text from them
        is_told = tables["half_squares"] < 1e29
        ids = np.where(is_told[ids], ids, is_told.argmax())
    if "is_text" in tables and len(marks := np.flatnonzero(tables["is_text"] == 0)):
        ids = np.insert(ids, [0, 2, length // 2, length // 2], marks[0])[:length]
    return ids


def _add(log_p: np.ndarray, boosts: dict[int, float]) -> None:
    log_p[[*boosts]] += [*boosts.values()]


def _recent(tables: dict[str, np.ndarray], ids: np.ndarray, size: int) -> np.ndarray:
    """The newest first. An encoder-decoder skips its marks."""
    recent = ids[::-1][:size]
    return recent[tables["is_text"][recent] > 0] if "is_text" in tables else recent


def _corpus_boosts(
    tables: dict[str, np.ndarray],
    settings: dict[str, Any],
    ids: np.ndarray,
    p: np.ndarray,
    state: np.ndarray | None,
) -> dict[int, float]:
    recent, p = _recent(tables, ids, 64 if "spelling" in tables else 256), np.maximum(p, 1e-35)
    said = [*recent.tolist(), *[None] * 64][:64]
    if "spelling" in tables and any(said[at : at + 3] == said[:3] for at in range(1, 62)):
        return {}
    if "scorer" in settings:
        scores = network(tables, settings["scorer"], recent, p, state)
    else:
        scores = mixture(tables["tokens"], settings["weights"], recent, p)
    if "spelling" in tables:
        scores = {token: min(score, scores[int(p.argmax())] + 4) for token, score in scores.items()}
    is_text = tables.get("is_text", np.ones(len(p)))
    boosts = {token: settings.get("strength", 1) * score for token, score in scores.items() if is_text[token]}
    if "spelling" in tables and boosts:  # speech: the candidates keep their total probability
        before, added = p[[*boosts]], np.minimum([*boosts.values()], 60)
        return dict(zip(boosts, added - np.log(before @ np.exp(added) / before.sum()), strict=True))
    return boosts


def _term_boosts(model: StrPath, settings: dict[str, Any], recent: np.ndarray) -> dict[int, float]:
    """The table of boosts is taken as the pass makes it. This checks that the graph finds them in it."""
    after = _term_table(ModelFiles.find(model).folder, json.dumps(settings))
    boosts: dict[int, float] = {}
    for length in range(min(len(recent), WINDOW) + 1):
        for token, boost in after.get(tuple(recent[:length][::-1].tolist()), {}).items():
            boosts[token] = max(boosts.get(token, 0), settings["strength"] * boost)
    for token in {*[*recent.tolist(), *[0] * 8][:8]} & after.get((), {}).keys():
        boosts[token] -= settings["strength"] * after[()][token]
    return boosts


@lru_cache(maxsize=1)
def _term_table(folder: Path, record: str) -> dict[tuple[int, ...], dict[int, float]]:
    settings = json.loads(record)
    return term_weights.boosts(term_weights.steps_of(settings["terms"], folder), settings["weights"])


def _stored(model: StrPath) -> tuple[dict[str, np.ndarray], Memory]:
    graph = ModelFiles.find(model).graph
    return _read(graph, graph.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _read(graph: Path, _modified: int) -> tuple[dict[str, np.ndarray], Memory]:
    model = ModelFiles.find(graph).load()
    tables = {
        name.removeprefix("ngm_onnx/").removeprefix("corpus/"): value.const_value.numpy()
        for name, value in model.graph.initializers.items()
        if name.startswith("ngm_onnx/") and value.const_value is not None
    }
    if (
        (memory := Memory.of(model)) is None
        or not memory.has_text
        or (memory.corpus and "tokens" not in tables)
    ):
        raise NgmError(f"the graph of {graph} holds no corpus")
    if memory.corpus:
        tokens = tables["tokens"] = tables["tokens"].astype(np.int32)
        tables["unigrams"] = np.bincount(tokens[tokens != SEPARATOR])
    return tables, memory
