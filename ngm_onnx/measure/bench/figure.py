"""The latency figure."""

from pathlib import Path

from matplotlib.figure import Figure

from ngm_onnx.folders import StrPath, check_picture, new_file
from ngm_onnx.measure.bench.compare import Benchmark

_TITLES = {"prefill": "Prefill", "decode": "One decode step"}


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
            places = range(len(timings))
            axes.set(title=f"{_TITLES[phase]}, batch {batch}", xlabel="tokens", ylabel="ms")
            if not timings:
                axes.set(xticks=[], yticks=[])
                axes.text(0.5, 0.5, "skipped", ha="center")
                continue
            axes.bar(
                [x - 0.2 for x in places],
                [t.base_seconds * 1e3 for t in timings],
                0.4,
                color="silver",
                label="base",
            )
            axes.bar([x + 0.2 for x in places], [t.seconds * 1e3 for t in timings], 0.4, label="with memory")
            for x, timing in enumerate(timings):
                label = timing.ratio.as_overhead().replace(" ", "\n", 1)
                top = max(timing.seconds, timing.base_seconds) * 1e3
                axes.annotate(label, (x, top), (0, 3), textcoords="offset points", ha="center", fontsize=8)
            axes.set_xticks(places, [f"{timing.case.length:,}" for timing in timings])
            axes.margins(y=0.4)
            axes.legend(loc="upper left", ncols=2, frameon=False)
    with new_file(output, force=force) as staged:
        figure.savefig(staged)
    return Path(output)
