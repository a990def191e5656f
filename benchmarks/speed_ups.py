"""The tables of the generation benchmark, from its runs: python benchmarks/speed_ups.py LOG"""

import json
import sys
from pathlib import Path

import numpy as np
from sides import UNTOLD_STOP, Run
from workloads import TARGETS, loops

from ngm_onnx.cli.shared import table

PLAIN, NO_DRAFT, LLAMA = "ours, one token a step", "ours, --no-draft", "llama.cpp"
HOOKS = "PyTorch hooks"
_SAMPLES = 2000

Row = dict[str, Run]
Results = dict[str, list[Row]]


def speed_up(rows: list[Row], side: str, rivals: list[str], seed: int) -> np.ndarray:
    """Over the fastest rival, in total time for as many tokens: as measured, then on resampled prompts."""

    def seconds(name: str) -> np.ndarray:
        return np.array([row[name].pace * len(row[PLAIN].tokens) for row in rows])

    picks = np.random.default_rng(seed).integers(len(rows), size=(_SAMPLES, len(rows)))
    picks[0] = np.arange(len(rows))
    return min(map(seconds, rivals), key=sum)[picks].sum(1) / seconds(side)[picks].sum(1)


def cell(samples: np.ndarray) -> str:
    return "{:.2f} [{:.2f}, {:.2f}]".format(samples[0], *np.percentile(samples, [2.5, 97.5]))


def speed_ups(results: Results, title: str, rivals: list[str]) -> str:
    lines = [
        (
            f"over {title}",
            *(f"{name} ({len(rows)})" for name, rows in results.items()),
            "geometric mean of " + ", ".join(name for name in TARGETS if name in results),
        )
    ]
    for side in next(iter(results.values()))[0]:
        ratios = {name: speed_up(results[name], side, rivals, seed) for seed, name in enumerate(results)}
        targets = [ratios[name] for name in TARGETS if name in ratios]
        lines.append(
            (side, *map(cell, ratios.values()), cell(np.exp(np.log(targets).mean(0))) if targets else "")
        )
    return table(lines)


def agrees(side: str, tokens: list[int], wanted: list[int]) -> bool:
    if side == HOOKS:  # it stops early
        return tokens == wanted[: len(tokens)]
    return [*tokens[:-1], wanted[-1] if tokens[-1] == UNTOLD_STOP else tokens[-1]] == wanted


def summary(rows: list[Row], side: str) -> tuple[str, ...]:
    runs, reference = [row[side] for row in rows], NO_DRAFT if NO_DRAFT in rows[0] else PLAIN
    same = sum(agrees(side, row[side].tokens, row[reference].tokens) for row in rows)
    pace = sum(run.decode_seconds for run in runs) / sum(len(run.tokens) - 1 for run in runs)
    first = np.mean([run.first_token_seconds for run in runs])
    peak = max(run.peak_bytes or 0 for run in runs)
    return (
        side,
        f"{pace * 1e3:.2f}",
        f"{first * 1e3:.0f}",
        f"{peak / 1e6:.0f}" * bool(peak),
        f"{same} of {len(rows)}",
    )


def report(results: Results) -> str:
    """An answer that loops is drafted almost whole, so a prompt on which any side loops stands apart."""
    rows, kept = [row for some in results.values() for row in some], {}
    for name, some in results.items():
        for row in some:
            kept.setdefault("loops" if any(loops(run.tokens) for run in row.values()) else name, []).append(
                row
            )
    rivals = {"ours, one token a step": [PLAIN], "plain GenAI": ["GenAI plain"], "plain llama.cpp": [LLAMA]}
    rivals["llama.cpp's best"] = [side for side in rows[0] if side.startswith(LLAMA)] or [LLAMA]
    tables = [speed_ups(kept, title, sides) for title, sides in rivals.items() if sides[0] in rows[0]]
    if "llama.cpp" in rows[0]:
        tables.append(speed_ups(results, "llama.cpp's best, loops included", rivals["llama.cpp's best"]))
    heading = ("side", "ms a token", "first token, ms", "peak MB", "same tokens as --no-draft")
    return "\n\n".join([*tables, table([heading, *(summary(rows, side) for side in rows[0])])])


if __name__ == "__main__":
    logged = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    print(
        report(
            {
                name: [{s: Run(*run) for s, run in row.items()} for row in rows]
                for name, rows in logged.items()
            }
        )
    )
