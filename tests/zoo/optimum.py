"""Optimum's exporter, and the tools that people run on what it writes."""

import shutil
import warnings

from tests import zoo
from tests.zoo.seq2seq import SEQ2SEQ

_TASKS = dict.fromkeys(SEQ2SEQ, "text2text-generation")
_TASKS |= dict.fromkeys(("whisper", "whisper-even"), "automatic-speech-recognition") | {
    "trocr": "image-to-text"
}


def export(arch, folder, task=None, **options):
    from optimum.exporters.onnx import main_export

    task = task or _TASKS.get(arch, "text-generation") + "-with-past"
    with warnings.catch_warnings(action="ignore"):
        main_export(str(zoo.checkpoint(arch)), folder, task=task, do_validation=False, **options)


def optimize(arch, folder, level):
    """Through ORTOptimizer: the exporter's own `optimize=` infers no shapes, and so fuses no skip norm."""
    from optimum.onnxruntime import AutoOptimizationConfig, ORTOptimizer

    optimizer = ORTOptimizer.from_pretrained(zoo.model(arch).parent, file_names=["model.onnx"])
    optimizer.optimize(AutoOptimizationConfig.with_optimization_level(level), folder, file_suffix="")


def quantize(arch, folder):
    from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

    quantizer = ORTQuantizer.from_pretrained(zoo.model(arch).parent)
    quantizer.quantize(AutoQuantizationConfig.avx2(is_static=False), folder, file_suffix="")


def merge(arch, folder):
    """A decoder for the prompt and one for the steps, as the two branches of an `If`."""
    from optimum.exporters.onnx import export
    from optimum.exporters.tasks import TasksManager
    from optimum.onnx import merge_decoders
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(zoo.checkpoint(arch))
    task = "text-generation"
    config = TasksManager.get_exporter_config_constructor("onnx", model, task, library_name="transformers")
    shutil.copytree(zoo.model(arch).parent, folder, dirs_exist_ok=True)
    prompt, steps = folder / "prompt.onnx", folder / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        export(model, config(model.config, use_past=True, use_past_in_inputs=False), prompt, opset=18)
    merge_decoders(prompt, steps, save_path=folder / "decoder_model_merged.onnx")
    prompt.unlink()
    steps.unlink()
