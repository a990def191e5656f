"""Time a model against its base, step for step."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count, product
from statistics import median

from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.memory import has_memory
from ngm_onnx.errors import NgmError
from ngm_onnx.folders import StrPath
from ngm_onnx.measure.bench.peak import peak_bytes
from ngm_onnx.measure.bench.timing import Ratio, Times, one_round, typical_ratio
from ngm_onnx.measure.bench.work import Case, Side, Work
from ngm_onnx.progress import progress
from ngm_onnx.runtime.runner import Runner

_WARM_UP = 3  # rounds: the first grows the arena, and on CUDA the second captures a graph


@dataclass(frozen=True)
class Timing:
    case: Case
    seconds: float
    """The median, of a whole prefill or of one step."""
    base_seconds: float
    ratio: Ratio
    rounds: int


@dataclass(frozen=True)
class Peak:
    case: Case
    bytes: int | None
    base_bytes: int | None


@dataclass(frozen=True)
class Benchmark:
    device: str
    timings: list[Timing]
    peaks: list[Peak]
    skipped: list[str]


def bench(
    model: StrPath,
    base: StrPath | None = None,
    *,
    lengths: Sequence[int] = (256, 1024, 2048, 4096),
    batches: Sequence[int] = (1, 8),
    phases: Sequence[str] = ("prefill", "decode"),
    seconds: float = 8.0,
    loads: int = 8,
    threads: int = 0,
    all_logits: bool = False,
    device: str = "cpu",
) -> Benchmark:
    """Time each case for about `seconds`. By default the base is `model` with its memory taken out.

    Where a session's weights happen to lie in memory makes it faster or slower for as long as it lives.
    So both sides are loaded `loads` times, and each load gives one measurement of each ratio.
    With `all_logits` a prefill computes them for every position, as most hosts do, and not just the last.
    """
    too_small = min(lengths, default=0) < 2 or min([*batches, loads]) < 1 or threads < 0
    if too_small or not 0 < seconds < float("inf"):
        raise NgmError("lengths must be at least 2, batches and loads 1, threads 0, and seconds above 0")
    if not set(phases) <= {"prefill", "decode"}:
        raise NgmError(f"the phases are prefill and decode, not {', '.join(phases)}")
    files = ModelFiles.find(model)
    if base is None and not has_memory(files.load()):
        raise NgmError(
            "this model has no memory; give a transformed one, or another to compare with as --base"
        )
    sides = {
        "model": Side(files.graph, device, threads),
        "base": Side(ModelFiles.find(base or model).graph, device, threads, without_memory=base is None),
    }
    cases = product(dict.fromkeys(phases), sorted(set(lengths)), sorted(set(batches)))
    trials = [_Trial(Case(phase, length, batch, all_logits)) for phase, length, batch in cases]
    with progress("bench", total=loads * len(trials)) as bar:
        for load in range(loads):
            runners = _load_together(dict(sorted(sides.items(), reverse=load % 2 == 1)))
            for trial in sorted(trials, key=lambda trial: trial.tokens):
                if not (trial.ratios or trial.skipped):
                    trial.skipped = _obstacle(trial, trials, runners["base"], seconds)
                # A case that overruns its share sits out, once it has the two results for an interval.
                has_turn = len(trial.ratios) < 2 or trial.spent < seconds * (load + 1) / loads
                if has_turn and not trial.skipped:
                    trial.run(runners, seconds / loads)
                bar.update()
            runners.clear()
    timed = [trial for trial in trials if not trial.skipped]
    skipped = [f"{trial.case}: {trial.skipped}" for trial in trials if trial.skipped]
    if not timed:
        raise NgmError("nothing could be timed" + "".join(f"; {reason}" for reason in skipped[:1]))
    largest = {trial.case.phase: trial.case for trial in sorted(timed, key=lambda trial: trial.tokens)}
    peaks = [Peak(case, *(peak_bytes(side, case) for side in sides.values())) for case in largest.values()]
    return Benchmark(device, [trial.result() for trial in timed], peaks, skipped)


def _load_together(sides: dict[str, Side]) -> dict[str, Runner]:
    """So both draw on the same free pages. Loaded in turn, the first of two equal models runs 2% slower."""
    with ThreadPoolExecutor(len(sides)) as pool:
        return dict(zip(sides, pool.map(Side.load, sides.values()), strict=True))


@dataclass
class _Trial:
    case: Case
    times: Times = field(default_factory=lambda: {"model": [], "base": []})
    ratios: list[float] = field(default_factory=list)
    """One for each load."""
    spent: float = 0.0
    skipped: str | None = None

    @property
    def tokens(self) -> int:
        return self.case.length * self.case.batch

    def run(self, runners: dict[str, Runner], seconds: float) -> None:
        started, times = time.perf_counter(), Times()
        try:
            works = {name: Work(runner, self.case) for name, runner in runners.items()}
            deadline = time.perf_counter() + seconds
            for number in count():
                for work in works.values():
                    work.prepare()
                one_round(times, works, number)
                if time.perf_counter() > deadline and (number >= _WARM_UP or self.case.phase == "prefill"):
                    break
        except (NgmError, MemoryError) as error:
            self.skipped = str(error) or "out of memory"
            return
        warm = {name: values[min(_WARM_UP, len(values) // 2) :] for name, values in times.items()}
        self.ratios.append(typical_ratio(warm["model"], warm["base"]))
        for name, values in warm.items():
            self.times[name] += values
        self.spent += time.perf_counter() - started

    def result(self) -> Timing:
        model, base = self.times["model"], self.times["base"]
        return Timing(self.case, median(model), median(base), Ratio.of(self.ratios), len(model))


def _obstacle(trial: _Trial, trials: list[_Trial], runner: Runner, seconds: float) -> str | None:
    case = trial.case
    if runner.context_length and case.length > runner.context_length:
        return f"the model takes at most {runner.context_length:,}"
    if case.phase == "decode":
        return None if runner.layout.tensors else "the model has no cache"
    done = [other for other in trials if other.case.phase == "prefill" and other.ratios]
    if nearest := max(done, key=lambda other: other.tokens, default=None):
        expected = median(nearest.times["base"]) * trial.tokens / nearest.tokens
        if expected > seconds:
            return f"one run would take {expected:.0f} s or more; raise --seconds above that"
    return None
