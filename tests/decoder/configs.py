"""Every default config of a model that writes text, as the installed transformers has it, raised by one."""

import json
import logging
import warnings

from ngm_onnx.decoder.config import stated_layer_counts, with_more_layers
from ngm_onnx.decoder.files import ModelFiles


def raise_all(folder):
    """For each model type: its config before and after, and what is wrong with the result, if anything."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    kinds = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT")
    found, files = {}, ModelFiles(folder / "model.onnx", folder)
    logging.disable(logging.ERROR)
    for model_type in sorted(
        {name for kind in kinds for name in getattr(auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")}
    ):
        with warnings.catch_warnings(action="ignore"):
            try:
                transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
                transformers.AutoConfig.from_pretrained(folder)
            except Exception:  # it has no defaults, or even those do not load
                continue
            before, counts = files.config("config.json"), stated_layer_counts(files)
            after = with_more_layers(files, 1).get("config.json", before)
            (folder / "config.json").write_text(json.dumps(after))
            try:
                transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
                raised = {name: count - 1 for name, count in stated_layer_counts(files).items()}
                fault = (
                    "no count" if not counts else None if raised == counts else f"{counts} became {raised}"
                )
            except Exception as error:
                fault = repr(error)[:300]
        found[model_type] = before, after, fault
    logging.disable(logging.NOTSET)
    return found
