"""Optimum's exporter, and the tools that people run on what it writes."""

import warnings

from tests import zoo


def export(arch, folder, task="text-generation-with-past", **options):
    from optimum.exporters.onnx import main_export

    with warnings.catch_warnings(action="ignore"):
        main_export(str(zoo.checkpoint(arch)), folder, task=task, do_validation=False, **options)
