import json
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
import torch

import ngm_onnx
from ngm_onnx.cli import main
from ngm_onnx.decoder.export import SOURCE_KEY
from ngm_onnx.decoder.hooks import hooks_in, remove_memory
from ngm_onnx.decoder.memory import METADATA_KEY, PREFIX
from ngm_onnx.measure import reference
from ngm_onnx.measure.verify import metrics
from ngm_onnx.runtime import providers

ALL = ["prefill", "chunked prefill", "cached decoding", "padded batch"]


@pytest.fixture
def make(zoo, tmp_path):
    """A model at the default scale, changed on disk by `mutate`."""

    def make(arch="llama", form="optimum", mutate=None, **settings):
        path = ngm_onnx.transform(zoo.model(arch, form), tmp_path / "ngm", **settings).model
        if mutate:
            mutate(model := ir.load(path))
            model.graph.sort()
            ir.save(model, path)
        return path

    return make


@pytest.fixture
def index(zoo, tmp_path):
    documents = enumerate(np.random.default_rng(0).integers(3, 40, (4, 200)))
    named = [(str(number), ids) for number, ids in documents]
    return ngm_onnx.build_index_from_ids(named, zoo.checkpoint("llama"), tmp_path / "index").path


@pytest.mark.parametrize(
    ("arch", "form", "scenarios"),
    [
        ("llama", "optimum", ALL),
        ("llama", "optimum-merged", ALL),
        ("llama", "optimum-fp16", ALL),
        ("llama", "optimum-int8", ALL),
        ("llama", "optimum-nocache", ["prefill", "padded batch"]),
        ("llama", "genai-int4", ALL),
        ("llama", "genai-embeds", ALL),
        ("llama", "genai-last-logits", ALL),
        ("gpt2", "optimum-o2", ALL),
        ("lfm2", "genai-fp32", ALL[:3]),
    ],
)
@pytest.mark.parametrize("with_reference", [True, False])
def test_each_form_passes(zoo, make, arch, form, scenarios, with_reference):
    found = ngm_onnx.verify(make(arch, form), zoo.checkpoint(arch) if with_reference else None, ["cpu"])
    assert found.failures == []
    assert [row.scenario for row in found.comparisons] == scenarios
    assert len(found.skipped) == len(ALL) - len(scenarios)
    assert all(row.effect > 0 for row in found.comparisons)


def _reroute(model, value, op_type, operand):
    """The memory's nodes, and only they, read `op_type(value, operand)` in place of `value`."""
    readers = [use for use in value.uses() if use.node.name.startswith(PREFIX)]
    assert readers
    tensor = ir.tensor(np.asarray(operand, value.dtype.numpy()))
    constant = ir.node("Constant", [], {"value": tensor}, name=f"{PREFIX}mutant/{value.name}/operand")
    changed = ir.node(op_type, [value, *constant.outputs], name=f"{PREFIX}mutant/{value.name}")
    for node in (constant, changed):
        node.outputs[0].name = node.name
        model.graph.append(node)
    for node, slot in readers:
        node.replace_input_with(slot, changed.outputs[0])


def only_the_record(model):
    record = model.metadata_props[METADATA_KEY]
    remove_memory(model)
    model.metadata_props[METADATA_KEY] = record


def no_memory(model):
    term = hooks_in(model.graph)[1][0].inputs[1]
    term.dtype = ir.DataType.FLOAT
    _reroute(model, term, "Mul", 0)


def one_layer_late(model):
    """Of a model transformed at layer 2. Both the record and the hook's name say 1."""
    record = json.loads(model.metadata_props[METADATA_KEY])
    record["ngm"]["layers"] = [1]
    model.metadata_props[METADATA_KEY] = json.dumps(record)
    (hook,) = hooks_in(model.graph)[2]
    hook.name = hook.name.replace("layer.2", "layer.1")


def one_reader_left_out(model):
    (hook,) = hooks_in(model.graph)[2]
    node, slot = next(use for use in hook.outputs[0].uses() if not use.node.name.startswith(PREFIX))
    node.replace_input_with(slot, hook.inputs[0])


def window_forgotten(model):
    for past in model.graph.inputs[-2:]:
        _reroute(model, past, "Mul", 0)


def padding_counted(model):
    _reroute(model, next(value for value in model.graph.inputs if value.name == "attention_mask"), "Max", 1)


def other_weights(model):
    table = model.graph.initializers["model.embed_tokens.weight"]
    _reroute(model, table, "Add", np.random.default_rng(0).normal(0, 0.01, table.shape.numpy()))


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (only_the_record, "the graph has none there"),
        (one_layer_late, "the memory of layer.1 is added to layer.2"),
        (one_reader_left_out, "readers"),
    ],
)
def test_a_misplaced_memory_fails(make, mutate, message):
    (failure,) = ngm_onnx.verify(make(mutate=mutate, layers=[2])).failures
    assert message in failure


@pytest.mark.parametrize("form", ["optimum", "optimum-fp16"])
@pytest.mark.parametrize(
    ("mutate", "scenarios"),
    [(no_memory, ALL), (other_weights, ALL), (window_forgotten, ALL[1:]), (padding_counted, ALL[3:])],
)
def test_a_wrong_term_fails_with_no_reference(make, form, mutate, scenarios):
    found = ngm_onnx.verify(make(form=form, mutate=mutate), runtimes=["cpu"])
    caught = [line.partition(":")[0] for line in found.failures if "the injected term" in line]
    assert caught == [f"cpu, {scenario}" for scenario in scenarios]


def test_the_term_is_checked_even_where_the_logits_cannot_show_it(zoo, make):
    found = ngm_onnx.verify(make(mutate=window_forgotten, scale=1e-6), zoo.checkpoint("llama"), ["cpu"])
    assert max(row.effect for row in found.comparisons) < 1e-4
    assert found.failures and all("the injected term" in line for line in found.failures)


@pytest.mark.parametrize("form", ["optimum", "genai-int4"])
def test_a_reference_with_other_weights_fails(zoo, make, form):
    (failure,) = ngm_onnx.verify(make(form=form), zoo.checkpoint("mistral"), ["cpu"]).failures
    assert "is another model: embedding" in failure


def test_a_reference_that_differs_in_its_last_layer_fails(zoo, make, tmp_path):
    model = reference.load(zoo.checkpoint("llama"))
    model.model.layers[3].mlp.down_proj.weight.data *= 1.2
    model.save_pretrained(tmp_path / "tuned")
    (failure,) = ngm_onnx.verify(make(), tmp_path / "tuned", ["cpu"]).failures
    assert "is another model: logits" in failure


@pytest.mark.parametrize(
    ("form", "ngm"),
    [("optimum", True), ("optimum-merged", False), ("optimum-nocache", False), ("genai-fp16", True)],
)
def test_the_corpus_memory_passes(zoo, make, index, form, ngm):
    found = ngm_onnx.verify(make(form=form, corpus=index, ngm=ngm), zoo.checkpoint("llama"), ["cpu"])
    assert found.failures == []
    assert all(row.effect > 100 * row.mix_error for row in found.comparisons)


def test_a_corpus_memory_that_forgets_fails(make, index):
    found = ngm_onnx.verify(make(mutate=window_forgotten, corpus=index, ngm=False), runtimes=["cpu"])
    assert len([line for line in found.failures if "the corpus mixture" in line]) == 3


@pytest.mark.parametrize("exists", [True, False])
def test_the_recorded_source_is_used_if_it_loads(zoo, make, tmp_path, exists):
    source = str(zoo.checkpoint("llama") if exists else tmp_path)
    path = make(mutate=lambda model: model.metadata_props.update({SOURCE_KEY: source}))
    found = ngm_onnx.verify(path, runtimes=["cpu"])
    assert found.passed and found.reference == (source if exists else None)
    assert len(found.skipped) == (not exists)


@pytest.mark.parametrize("gate", ["relu", "signed", "none"])
def test_the_numpy_term_is_the_references(gate):
    h, e = np.random.default_rng(0).normal(size=(2, 9, 8))
    h[3], e[:2] = 0, 0
    settings = {"ngrams": [1, 4], "scale": 0.5, "gate": gate}
    wanted = reference.injected_term(torch.tensor(h), torch.tensor(e), **settings)
    np.testing.assert_allclose(metrics.injected_term(h, e, settings), wanted, atol=1e-12)


def test_a_missing_runtime_is_skipped_unless_asked_for(make, monkeypatch, capsys):
    monkeypatch.setattr(providers.ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setitem(sys.modules, "openvino", None)
    providers._load_cuda.cache_clear()
    path = str(make())
    assert main(["verify", path]) == 0
    text = capsys.readouterr().out
    assert "skipped: cuda" in text and "skipped: openvino" in text and text.endswith("PASSED\n")
    for options in (["--device", "cuda"], ["--runtimes", "cpu,openvino"]):
        assert main(["verify", path, *options, "--json"]) == 1
        (failure,) = json.loads(capsys.readouterr().out)["failures"]
        assert "pip install" in failure


def test_a_base_model_is_refused(zoo, capsys):
    assert main(["verify", str(zoo.model("llama"))]) == 1
    assert "no memory to verify" in capsys.readouterr().err


def test_openvino_runs_with_no_telemetry_and_no_torch(make):
    script = """
import sys
sys.modules["transformers"] = None
class NoTorch:
    def find_spec(name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, NoTorch)
import ngm_onnx
found = ngm_onnx.verify(sys.argv[1], runtimes=["cpu", "openvino"])
assert found.passed and len(found.comparisons) == 8, found
assert "the 'export' extra" in found.skipped[0]
assert not [name for name in sys.modules if "telemetry" in name]
"""
    path = make(form="genai-fp32", mutate=lambda model: model.metadata_props.update({SOURCE_KEY: "."}))
    subprocess.run([sys.executable, "-c", script, path], check=True)


@pytest.mark.parametrize("with_reference", [True, False])
def test_an_export_whose_cached_steps_are_wrong_fails(zoo, tmp_path, with_reference):
    model = ir.load(source := zoo.copy("llama", "optimum", tmp_path / "source"))
    for past in [value for value in model.graph.inputs if value.name.endswith(".value")]:
        (join,) = [node for node in past.consumers() if node.op_type == "Concat"]
        model.graph.insert_before(join, wrong := ir.node("Neg", [past]))
        join.replace_input_with(0, wrong.outputs[0])
    ir.save(model, source)
    path = ngm_onnx.transform(source, tmp_path / "out").model
    found = ngm_onnx.verify(path, zoo.checkpoint("llama") if with_reference else None, ["cpu"])
    assert not found.passed and not found.skipped
    assert [line.partition(" at fault")[0] for line in found.failures] == [
        f"cpu, {scenario}: the export is" for scenario in ALL[1:]
    ]


class _MixesPositions(ngm_onnx.SplicePass):
    def splice(self, into):
        into.replace_logits(lambda logits: into.op("Add", logits, into.op("CumSum", logits, 1)))


def test_a_pass_that_needs_the_logits_of_other_positions_fails(make):
    found = ngm_onnx.verify(make(form="optimum-nocache", passes=[_MixesPositions()]), runtimes=["cpu"])
    assert "computed alone, the last logits are off" in found.failures[0]


def _rewriting(table, change):
    def mutate(model):
        value = model.graph.initializers[PREFIX + "corpus/" + table]
        value.const_value = ir.tensor(change(value.const_value.numpy().copy()), name=value.name)

    return mutate


def _scaling(script, factor):
    def mutate(model):
        value = [node for node in model.graph if f"/{script}/" in node.name][-1].outputs[0]
        value.dtype = ir.DataType.FLOAT
        _reroute(model, value, "Mul", factor)

    return mutate


def other_recorded_weights(model):
    record = json.loads(model.metadata_props[METADATA_KEY])
    hidden = record["corpus"]["scorer"]["hidden"]
    hidden["count_1"], hidden["count_2"] = hidden["count_2"], hidden["count_1"]
    model.metadata_props[METADATA_KEY] = json.dumps(record)


@pytest.mark.parametrize(
    "mutate",
    [
        other_recorded_weights,
        _scaling("network", 0.98),
        _scaling("over_followers", 0),
        _scaling("familiarity", 0.9),
        _scaling("nearest_keys", 0.9),
        _rewriting("summary_of", np.zeros_like),
        _rewriting("blocks", lambda blocks: np.roll(blocks, 1, axis=0)),
        _rewriting("token_counts", lambda counts: 2 * counts),
    ],
    ids=range(8),
)
def test_a_wrong_scorer_or_table_fails(zoo, make, tmp_path, mutate):
    documents = [("text", np.random.default_rng(0).zipf(1.5, 2000) % 500)]
    index = ngm_onnx.build_index_from_ids(documents, zoo.checkpoint("llama"), tmp_path / "zipf").path
    found = ngm_onnx.verify(make(mutate=mutate, corpus=index, ngm=False, neighbours=True), runtimes=["cpu"])
    assert len([line for line in found.failures if "the corpus mixture" in line]) == 4
