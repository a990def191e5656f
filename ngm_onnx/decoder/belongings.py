"""Which files in a folder belong to the model. All others are the user's, and must stay behind.

A file belongs if a host reads it, by its exact name or because a config names it, or if it is the
model's licence or card.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ngm_onnx.decoder.config import stated_layer_counts
from ngm_onnx.decoder.files import ModelFiles, named_file

_CONFIGS = (
    *("config.json", "genai_config.json", "generation_config.json", "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_processor_config.json", "audio_feature_extraction.json"),
)
_OTHER_HOST_FILES = (
    *("ort_config.json", "quantization_config.json", "quantize_config.json"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "qwen.tiktoken", "tiktoken.model"),
    *("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("source.spm", "target.spm", "target_vocab.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_TEMPLATES_AND_ADAPTERS = ("additional_chat_templates/*.jinja", "*.onnx_adapter", "adapters/*.onnx_adapter")
_LICENCE_OR_CARD = re.compile(
    r"(licen[cs]e([-_](model|code|mit|apache))?|copying|notice|use_policy)(\.md|\.txt)?|readme\.md",
    re.IGNORECASE,
)
_NAMES_A_FILE = re.compile(r"(\w+_)?filename|(vocab|merges|tiktoken|tokenizer)_file")
_SIBLING_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)
_FEATURES = {"inputs_embeds", "image_features", "audio_features"}


def side_files(source: ModelFiles) -> set[Path]:
    """Configs, tokenizer, licence and card. A graph that lies alone among other files has none."""
    folder, names = source.folder, {*_CONFIGS, *_OTHER_HOST_FILES}
    if "model_type" not in source.config("config.json") and "config.json" not in stated_layer_counts(source):
        names.remove("config.json")  # some other program's
    present = {name for name in names if (folder / name).is_file()}
    if not any(name.endswith(".json") for name in present):
        return set()
    files = {folder / name for name in present}
    files |= {path for pattern in _TEMPLATES_AND_ADAPTERS for path in folder.glob(pattern) if path.is_file()}
    files |= {path for path in folder.iterdir() if _LICENCE_OR_CARD.fullmatch(path.name) and path.is_file()}
    for name in present.intersection(_CONFIGS):
        files |= {path for path in _named_in(source, name) if path.suffix.lower() != ".onnx"}
    return _with_imports(files)


def companion_graphs(source: ModelFiles, *, has_encoder: bool, takes_embeddings: bool) -> set[ModelFiles]:
    """The graphs that run beside a decoder: all that genai_config.json names, its encoder, and those that
    make its `inputs_embeds`."""
    named = _named_in(source, "genai_config.json") - {source.graph}
    graphs = {ModelFiles(path, source.folder) for path in named if path.suffix.lower() == ".onnx"}
    graphs.update(source.encoders() * has_encoder)
    for sibling in set(source.siblings() * takes_embeddings) - {*source.forms(), *graphs}:
        outputs = {value.name for value in sibling.load().graph.outputs}
        if outputs & _FEATURES and "logits" not in outputs:
            graphs.add(sibling)
    return graphs


def _named_in(source: ModelFiles, config: str) -> set[Path]:
    return set(filter(None, (named_file(source.folder, name) for name in _file_names(source.config(config)))))


def _file_names(entry: Any, key: str = "") -> Iterator[str]:
    if isinstance(entry, dict):
        for inner_key, inner in entry.items():
            yield from _file_names(inner, key if key == "auto_map" else inner_key)
    elif isinstance(entry, list):
        for inner in entry:
            yield from _file_names(inner, key)
    elif isinstance(entry, str) and key == "auto_map":  # "module.Class"
        yield entry.rpartition(".")[0] + ".py"
    elif isinstance(entry, str) and _NAMES_A_FILE.fullmatch(key):
        yield entry


def _with_imports(files: set[Path]) -> set[Path]:
    """transformers loads a model's own code together with the siblings that it imports."""
    imported = {
        path.with_name(f"{module}.py")
        for path in files
        if path.suffix == ".py"
        for module in _SIBLING_IMPORT.findall(path.read_text(encoding="utf-8", errors="replace"))
    }
    new = set(filter(Path.is_file, imported)) - files
    return _with_imports(files | new) if new else files
