"""Tiny random models, put through the real exporters on first use and kept under `.cache/zoo/`.

    from tests import zoo
    zoo.checkpoint("llama")            # a Hugging Face folder
    zoo.model("llama", "genai-int4")   # an .onnx file, in a folder with its configs and tokenizer

Treat what they return as read-only. Delete `.cache/zoo/` after changing a recipe.
"""

import shutil
from functools import partial
from pathlib import Path

from tests.zoo import genai, seq2seq
from tests.zoo.architectures import (
    ARCHITECTURES,
    NEEDS_TRANSFORMERS_5,
    PRETRAINED,
    save_checkpoint,
    save_text_decoder,
)
from tests.zoo.cache import CACHE, built_once
from tests.zoo.forms import FORMS

__all__ = ["ARCHITECTURES", "FORMS", "PRETRAINED", "checkpoint", "copy", "model"]


def checkpoint(arch) -> Path:
    """The Hugging Face folder of a name in ARCHITECTURES, SEQ2SEQ or PRETRAINED, or of smolvlm-decoder."""
    if arch in PRETRAINED:
        from huggingface_hub import snapshot_download

        patterns = ["*.json", "merges.txt", "model.safetensors"]
        return Path(snapshot_download(PRETRAINED[arch], allow_patterns=patterns, ignore_patterns="*/*"))
    if arch == "smolvlm-decoder":
        save = partial(save_text_decoder, checkpoint("smolvlm"))
    elif arch in seq2seq.SEQ2SEQ:
        save = partial(seq2seq.save_checkpoint, arch)
    elif arch in NEEDS_TRANSFORMERS_5:
        save = partial(genai.call, save_checkpoint, arch)
    else:
        save = partial(save_checkpoint, arch)
    return built_once(CACHE / "zoo" / arch, save)


def model(arch, form="optimum") -> Path:
    """The graph of that architecture as a name in FORMS exports it."""
    folder = built_once(CACHE / "zoo" / f"{arch}-{form}", lambda folder: FORMS[form](arch, folder))
    return min(folder.rglob("*.onnx"))


def copy(arch, form, folder) -> Path:
    """Like `model`, but in a new `folder` that the caller may change."""
    graph, source = model(arch, form), CACHE / "zoo" / f"{arch}-{form}"
    return Path(shutil.copytree(source, folder)) / graph.relative_to(source)
