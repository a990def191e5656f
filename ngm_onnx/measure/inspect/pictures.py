"""Draw an `Alignment`."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from ngm_onnx.folders import StrPath, check_picture, new_file
from ngm_onnx.measure.inspect.alignment import Alignment


def draw_alignment(found: Alignment, output: StrPath, *, force: bool = False) -> Path:
    """Write a .png, .svg or .pdf: three curves over the layers, and the cross-position maps."""
    check_picture(output, force=force)
    figure = Figure(figsize=(12, 9), dpi=90, layout="constrained")
    rows = figure.add_gridspec(2, height_ratios=(3, 4))
    _curves(figure.add_subfigure(rows[0]), found)
    _maps(figure.add_subfigure(rows[1]), found)
    with new_file(output, force=force) as staged, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(staged)
    return Path(output)


def _curves(figure: SubFigure, found: Alignment) -> None:
    figure.suptitle(f"Means over {found.tokens:,} tokens; NGM's layers are shaded")
    cosine, gate, injection = figure.subplots(1, 3)
    for size, cosines, opened in zip(found.settings.ngrams, found.cosine, found.gate_open, strict=True):
        cosine.plot(cosines, ".-", label=f"own {size}-gram")
        gate.plot(opened, ".-", label=f"{size}-gram")
    cosine.plot(np.mean(found.shuffled_cosine, 0), "--", color="black", label="another position's")
    cosine.plot(np.mean(found.random_cosine, 0), ":", color="grey", label="a random vector")
    cosine.set(title="Cosine with the stream")
    gate.set(title="How often the gate opens", ylim=(-0.03, 1.03))
    gate.yaxis.set_major_formatter(PercentFormatter(1))
    injection.plot(found.injection, ".-", color="tab:green")
    injection.set(title=f"Injection ÷ stream, at scale {found.settings.scale:g}")
    injection.set_ylim(bottom=0)
    injection.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    cosine.legend(framealpha=1)
    gate.legend(framealpha=1)
    for axes in (cosine, gate, injection):
        axes.set_xlabel("after layer")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        for layer in found.settings.layers or ():
            axes.axvspan(layer - 0.4, layer + 0.4, color="gold", alpha=0.3, linewidth=0)


def _maps(figure: SubFigure, found: Alignment) -> None:
    labels = [repr(token.strip(" ") or "␣")[1:-1][:12].replace("$", r"\$") for token in found.map_tokens]
    for axes, (layer, cosines) in zip(
        figure.subplots(1, len(found.maps), squeeze=False)[0], found.maps.items(), strict=True
    ):
        reach = np.abs(cosines).max()
        image = axes.imshow(cosines, cmap="RdBu_r", vmin=-reach, vmax=reach)
        axes.axline((0, 0), slope=1, color="black", linewidth=0.5)
        figure.colorbar(image, ax=axes, shrink=0.7)
        axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize=9)
        axes.set_yticks(range(len(labels)), labels, fontsize=9)
        axes.set(
            title=f"Cosines across positions, after layer {layer}",
            xlabel=f"the {found.settings.ngrams[0]}-gram that ends at",
            ylabel="the stream at",
        )
