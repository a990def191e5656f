"""Run a model and its base through each scenario in each runtime, and judge the results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx_ir as ir

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.export import SOURCE_KEY
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.decoder.finder import well_formed
from ngm_onnx.decoder.fixed import room_in
from ngm_onnx.decoder.interface import Interface
from ngm_onnx.decoder.memory import Memory, has_memory
from ngm_onnx.decoder.naming import LATER_STEPS
from ngm_onnx.errors import NgmError, naming_extras
from ngm_onnx.folders import StrPath
from ngm_onnx.measure import corpus_reference
from ngm_onnx.measure.verify import metrics, survey
from ngm_onnx.measure.verify.report import Comparison, Verification
from ngm_onnx.measure.verify.scenarios import LENGTH, PREFILL, ROWS, SCENARIOS, Scenario, Values
from ngm_onnx.progress import progress
from ngm_onnx.runtime import providers
from ngm_onnx.runtime.embedder import Embedder
from ngm_onnx.runtime.encoder import STATES, Encoder
from ngm_onnx.runtime.openvino import OpenVinoRunner, import_openvino
from ngm_onnx.runtime.runner import Runner
from ngm_onnx.text.tokens import load_tokenizer

if TYPE_CHECKING:
    from ngm_onnx.measure.verify.pytorch import Reference

RUNTIMES = ("cpu", "cuda", "webgpu", "openvino")

_TEXT = (
    "The keeper of the lighthouse wrote down the weather every morning, and every morning the weather was "
    "much the same: wind from the west, rain by noon, and 12 ships past the point before dark."
)
_TIMES_THE_BASE = 3
_FULL_ROUNDING, _HALF_ROUNDING = 1e-3, 3e-2  # allowed in the memory's own arithmetic, in fp32 and in fp16


class _Limits(NamedTuple):
    same_model: float
    """The relative distance up to which two results come from the same weights."""
    floor: float
    """The error in log-probabilities, as a share of their range, that is never a fault."""


_FULL, _HALF, _QUANTISED = _Limits(0.01, 2e-5), _Limits(0.1, 5e-3), _Limits(0.6, 5e-2)


def verify(
    model: StrPath,
    reference: StrPath | None = None,
    runtimes: Sequence[str] | None = None,
    device: str = "cpu",
) -> Verification:
    """Check a transformed model. `reference` is its PyTorch source; by default, the one `export` recorded.

    By default, each of RUNTIMES that is installed takes part. One that is named must run, as must `device`.
    """
    if unknown := [name for name in [*(runtimes or ()), device] if name not in RUNTIMES]:
        raise NgmError(f"the runtimes are {', '.join(RUNTIMES)}, and {unknown[0]!r} is none of them")
    required = [*(runtimes or ["cpu"]), *[device] * (device != "cpu")]
    files, whole = ModelFiles.find(model, any_precision=True), Verification()
    forms = [files, *files.forms()] if Path(model).is_dir() else [files]
    # A decoder that is split in two is checked as one.
    forms = [
        form for form in forms if form is files or not (form.name.part == LATER_STEPS and form.partner())
    ]
    for form in forms:
        with well_formed():
            check = _Check(form, required)
        report = check.run(reference, [*dict.fromkeys([*(runtimes or RUNTIMES), *required])])
        whole.reference, label = report.reference, f"{form.graph.name}, " * (len(forms) > 1)
        whole.comparisons += report.comparisons
        whole.skipped += [reason for reason in report.skipped if reason not in whole.skipped]
        whole.failures += [label + reason for reason in report.failures]
    return whole


class _Check:
    def __init__(self, files: ModelFiles, required: list[str]) -> None:
        self._required = required
        self._files, loaded = files, files.load_whole()
        self._recorded_source = loaded.metadata_props.get(SOURCE_KEY)
        if (memory := Memory.of(loaded)) is None:
            raise NgmError(
                "the memory's record was dropped from the metadata, so there is nothing to check it against"
                if has_memory(loaded)
                else "this model has no memory to verify; transform adds one"
            )
        interface = Interface.of(loaded.graph)
        self._vocabulary = flow.static_dim(interface.logits, -1)
        self._takes_embeddings = interface.takes_embeddings
        self._room = room_in(files, interface)
        self._encoded = Encoder(files).of_noise() if interface.encoded else {}
        self._memory, self._layers = memory, list(memory.ngm["layers"]) if memory.ngm else []
        self._graph = graph = survey.survey(loaded, memory)
        self.report = Verification(failures=list(graph.faults))
        self.is_sound = not graph.faults
        """False once it is known that running the model further would show nothing."""
        self._same_model, self._floor = _QUANTISED if graph.quantised else _HALF if graph.half else _FULL
        self._exact = _HALF_ROUNDING if graph.half else _FULL_ROUNDING
        self._compared = survey.UNMIXED if memory.has_text and not memory.passes else "logits"
        """The corpus has a check of its own, since rounding can change which neighbours are found."""
        self._reference: Reference | None = None
        self._yardsticks: list[np.ndarray] = []
        """Log-probabilities of each row on its own: the base model's, then the model's."""

    def run(self, reference: StrPath | None, runtimes: list[str]) -> Verification:
        report = self.report
        if report.passed:
            self._prepare(reference)
        for runtime in progress("verify", runtimes):
            if self.is_sound:
                try:
                    self._run_in(runtime)
                except NgmError as error:
                    (report.failures if runtime in self._required else report.skipped).append(
                        f"{runtime}: {error}"
                    )
        return report

    def _prepare(self, given: StrPath | None) -> None:
        """Load the reference, and choose the rows to run."""
        if source := str(given or self._recorded_source or ""):
            try:
                with naming_extras():
                    from ngm_onnx.measure.verify.pytorch import Reference
                self._reference, self.report.reference = Reference(source, self._encoded.get(STATES)), source
            except NgmError as error:
                if given:
                    raise
                self.report.skipped.append(f"the recorded source as a reference: {error}")
        tokens = ids = self._ids()
        if self._reference:
            (size, width), count = self._reference.table.shape, self._reference.num_layers
            if (count, width) != (
                self._memory.num_layers,
                self._graph.width or width,
            ) or size <= tokens.max():
                self._reject([f"it has {count} layers of width {width}, and {size:,} tokens"])
        if self._takes_embeddings and self._memory.has_text:
            tokens = Embedder(self._files)(ids)
        elif self._takes_embeddings and self._reference and self.is_sound:
            tokens = self._reference.table[ids]
        elif self._takes_embeddings:
            tokens = (
                np.random.default_rng(0).normal(0, 0.1, (LENGTH, self._graph.width or 0)).astype(np.float32)
            )
        self._id_rows, self._rows = ([some[part][: self._room] for part in ROWS] for some in (ids, tokens))
        if self._memory.passes:
            self.report.skipped.append(f"what {', '.join(self._memory.passes)} should compute is not known")

    def _run_in(self, runtime: str) -> None:
        """Raises NgmError if the runtime is missing or cannot run the base model."""
        load = partial(self._load, runtime)
        streams = [survey.STREAM.format(layer) for layer in self._layers]
        base = self._run_base(
            runtime,
            load(edit=partial(survey.tap_base, num_layers=self._memory.num_layers, layers=self._layers)),
            [survey.EMBEDDING, *streams] if streams else [],
        )
        if not self.is_sound:
            return
        if not base:
            raise NgmError("the base model runs in no scenario")
        outputs = [*streams, *map(survey.TERM.format, self._layers)]
        if self._memory.has_text:
            outputs += [survey.UNMIXED, survey.MIXED]
            outputs += [survey.STATE] * bool((self._memory.corpus or {}).get("neighbours"))
        try:
            runner = load(edit=partial(survey.tap_memory, found=self._graph, memory=self._memory))
            if len(self._yardsticks) == 1:
                self._yardsticks.append(self._model_yardstick(runner))
            self._check_last_position(runtime, runner)
            for scenario, values in base.items():
                self._compare(runtime, scenario, self._run(scenario, runner, outputs), values)
        except NgmError as error:
            self.report.failures.append(f"{runtime} runs the base model, but not this one: {error}")

    def _load(self, runtime: str, edit: Callable[[ir.Model], object]) -> Runner:
        if runtime == "openvino":
            import_openvino()
            runner: Runner = OpenVinoRunner(self._files.graph, edit=edit)
        else:
            providers.require(runtime)
            runner = Runner(self._files.graph, runtime, edit)
        runner.feeds.makes_up_floats = True
        return runner

    def _run_base(self, runtime: str, runner: Runner, outputs: list[str]) -> dict[Scenario, Values]:
        if not self._yardsticks:
            if self._reference:
                row, values = self._rows[0], self._run(PREFILL, runner, outputs)
                if found := list(self._reference.mismatches(row, values, self._layers, self._same_model)):
                    self._reject(found)
                    return {}
            self._yardsticks.append(self._alone(self._reference.logits if self._reference else runner))
        results = {}
        for scenario in SCENARIOS:
            if scenario.needs_cache and not runner.layout.tensors:
                self.report.skipped.append(f"{runtime}, {scenario.name}: the model has no cache")
                continue
            if scenario.rows > 1 and runner.has_encoder and runner.padding_side is None:
                self.report.skipped.append(
                    f"{runtime}, {scenario.name}: this decoder's rows are never padded"
                )
                continue
            try:
                values = self._run(scenario, runner, outputs)
                logits = metrics.log_softmax(values["logits"])
                if (apart := metrics.distance(logits, self._yardsticks[0][: len(logits)])) > self._same_model:
                    raise NgmError(f"its logits are {apart:.0%} off")
                results[scenario] = values
            except NgmError as error:
                if scenario.is_beyond(runner):
                    reason = f"the base model is not made for it ({error})"
                    self.report.skipped.append(f"{runtime}, {scenario.name}: {reason}")
                else:
                    self._blame_base(runtime, scenario, error)
        return results

    def _blame_base(self, runtime: str, scenario: Scenario, error: NgmError) -> None:
        """The export is at fault, unless another runtime has done the same with it."""
        worked = any(row.scenario == scenario.name for row in self.report.comparisons)
        culprit = runtime if worked else "the export" if runtime == "cpu" else f"the export or {runtime}"
        reason = f"{runtime}, {scenario.name}: {culprit} is at fault, since even without the memory {error}"
        excused = worked and runtime not in self._required
        (self.report.skipped if excused else self.report.failures).append(reason)

    def _check_last_position(self, runtime: str, runner: Runner) -> None:
        """`generate` computes logits only for a prompt's last token, which a pass must not notice."""
        row = self._rows[0][None]
        steps = (runner.start(LENGTH, encoded=self._encoded).step(row, keep=n) for n in (1, None))
        last, whole = (metrics.log_softmax(logits[0, -1]) for logits in steps)
        if not (error := metrics.largest(last, whole)) <= self._floor * np.ptp(whole):
            self.report.failures.append(f"{runtime}: computed alone, the last logits are off by {error:.2g}")

    def _model_yardstick(self, runner: Runner) -> np.ndarray:
        reference, memory = self._reference, self._memory
        if reference is None or memory.passes:
            return self._alone(runner, self._compared)
        return self._alone(partial(reference.logits, ngm=memory.ngm))

    def _compare(self, runtime: str, scenario: Scenario, values: Values, base: Values) -> None:
        actual, base_actual = (metrics.log_softmax(side["logits"]) for side in (values, base))
        effect, actual = metrics.largest(actual, base_actual), metrics.log_softmax(values[self._compared])
        base_wanted, wanted = (rows[: len(actual)] for rows in self._yardsticks)
        error, base_error = metrics.largest(actual, wanted), metrics.largest(base_actual, base_wanted)
        term_error = max((self._term_error(i, values, base) for i in self._layers), default=None)
        mix_error = self._mix_error(values) if self._memory.has_text else None
        limits = {
            "the log-probabilities are": (error, _TIMES_THE_BASE * base_error + self._floor * np.ptp(wanted)),
            "the injected term is": (term_error, self._exact),
            "the corpus mixture is": (mix_error, 2 * self._exact),
        }
        failures = [
            f"{runtime}, {scenario.name}: {what} off by {found:.2g}, and the limit is {limit:.2g}"
            for what, (found, limit) in limits.items()
            if found is not None and not found <= limit
        ]
        self.report.failures += failures
        self.report.comparisons.append(
            Comparison(
                runtime,
                scenario.name,
                error,
                kl=metrics.kl_divergence(wanted, actual),
                top1=float(np.mean(actual.argmax(1) == wanted.argmax(1))),
                base_error=base_error,
                effect=effect,
                term_error=term_error,
                mix_error=mix_error,
                ok=not failures,
                graph=self._files.graph.name,
            )
        )

    def _term_error(self, layer: int, values: Values, base: Values) -> float:
        """From the model's own stream and the base model's own embedding, so no rounding builds up."""
        ngm, h, e = self._memory.ngm or {}, values[survey.STREAM.format(layer)], base[survey.EMBEDDING]
        wanted = np.concatenate([metrics.injected_term(h[at], e[at], ngm) for _, at in self._spans(len(h))])
        # Where every gate is shut, the term is measured against what a cosine of 0.001 would let through.
        size = max(np.abs(wanted).max(), 1e-3 * abs(ngm["scale"]) * np.abs(e).max(), 1e-30)
        return metrics.largest(values[survey.TERM.format(layer)] / size, wanted / size)

    def _mix_error(self, values: Values) -> float:
        """Likewise from the model's own logits and final state."""
        logits, states = values[survey.UNMIXED], values.get(survey.STATE)
        wanted = [
            corpus_reference.mix(self._files.graph, ids, logits[at], None if states is None else states[at])
            for ids, at in self._spans(len(logits))
        ]
        return metrics.largest(*map(metrics.log_softmax, (values[survey.MIXED], np.concatenate(wanted))))

    def _spans(self, tokens: int) -> Iterator[tuple[np.ndarray, slice]]:
        """The ids of the rows that make up the first `tokens` values, and where each lies among them."""
        bounds = pairwise(np.cumsum([0, *map(len, self._rows)]))
        return ((row, slice(*at)) for row, at in zip(self._id_rows, bounds, strict=True) if at[0] < tokens)

    def _run(self, scenario: Scenario, runner: Runner, outputs: Sequence[str]) -> Values:
        return scenario.run(
            runner, self._rows, outputs, "right" if self._graph.closes_gaps else "left", self._encoded
        )

    def _alone(
        self, source: Runner | Callable[[np.ndarray], np.ndarray], output: str = "logits"
    ) -> np.ndarray:
        """The log-probabilities of each row on its own."""
        outputs = [output] * (output != "logits")
        logits = [
            source(row)
            if callable(source)
            else PREFILL.run(source, [row], outputs, "left", self._encoded)[output]
            for row in self._rows
        ]
        return metrics.log_softmax(np.concatenate(logits))

    def _ids(self) -> np.ndarray:
        """Text if there is a tokenizer, with ids that fill each digit of the history."""
        if self._memory.has_text:
            return np.asarray(corpus_reference.sample_ids(self._files.graph, LENGTH))
        size = self._vocabulary or 256
        ids = np.random.default_rng(0).integers(size, size=LENGTH)
        with suppress(NgmError, ModuleNotFoundError):
            text = load_tokenizer(self._files.folder).encode(_TEXT, add_special_tokens=False).ids[:LENGTH]
            ids[: len(text)] = text
        ids[-6:-2] = size - 1, 0, 255, 256
        return ids % size

    def _reject(self, mismatches: list[str]) -> None:
        self.report.failures.append(f"{self.report.reference} is another model: {'; '.join(mismatches)}")
        self.is_sound = False
