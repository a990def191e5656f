"""The latency figure."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ngm_onnx.folders import StrPath, check_picture, new_file
from ngm_onnx.measure.bench.compare import Benchmark

_TITLES = {"prefill": "Prefill", "decode": "One decode step"}
_BAR_WIDTH = 0.4


def draw_latency(found: Benchmark, output: StrPath, *, force: bool = False) -> Path:
    """Bars for the base and the model side by side, as in the paper, with a row for each batch size."""
    check_picture(output, force=force)
    phases = list(dict.fromkeys(timing.case.phase for timing in found.timings))
    batches = sorted({timing.case.batch for timing in found.timings})
    figure = Figure(figsize=(5.5 * len(phases), 0.5 + 3.3 * len(batches)), dpi=100, layout="constrained")
    figure.suptitle(f"Latency on {found.device.upper()}; overhead with its 95% interval")
    for batch, row in zip(batches, figure.subplots(len(batches), len(phases), squeeze=False), strict=True):
        for phase, axes in zip(phases, row, strict=True):
            timings = [t for t in found.timings if (t.case.phase, t.case.batch) == (phase, batch)]
            places = np.arange(len(timings))
            axes.set(title=f"{_TITLES[phase]}, batch {batch}", xlabel="tokens", ylabel="ms")
            if not timings:
                axes.set(xticks=[], yticks=[])
                axes.text(0.5, 0.5, "skipped", ha="center")
                continue
            base_ms, ms = 1e3 * np.array([(t.base_seconds, t.seconds) for t in timings]).T
            axes.bar(places - _BAR_WIDTH / 2, base_ms, _BAR_WIDTH, color="silver", label="base")
            axes.bar(places + _BAR_WIDTH / 2, ms, _BAR_WIDTH, label="with memory")
            for x, timing, top in zip(places, timings, np.maximum(base_ms, ms), strict=True):
                label = timing.ratio.as_overhead().replace(" ", "\n", 1)
                axes.annotate(label, (x, top), (0, 3), textcoords="offset points", ha="center", fontsize=8)
            axes.set_xticks(places, [f"{timing.case.length:,}" for timing in timings])
            axes.margins(y=0.4)
            axes.legend(loc="upper left", ncols=2, frameon=False)
    with new_file(output, force=force) as staged:
        figure.savefig(staged)
    return Path(output)
