"""Encoder-decoders in each form, against PyTorch and a scan of the corpus."""

import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest

import ngm_onnx
from ngm_onnx import NgmError
from ngm_onnx.corpus.tables import SEPARATOR
from ngm_onnx.passes.corpus import speech
from ngm_onnx.text.spelling import Spelling
from tests import zoo
from tests.parity import NGM, log_softmax
from tests.pipeline.test_files import hashes
from tests.speech import TEXT, heard, transformed
from tests.zoo.seq2seq import END, PRE_NORM, SEQ2SEQ, TIMESTAMP, TRANSCRIPT

GRAPHS = ["decoder_model_merged.onnx", "decoder_model.onnx"]


@pytest.mark.parametrize("arch", [arch for arch in SEQ2SEQ if "-" not in arch])
def test_every_graph_is_right_and_the_encoder_is_untouched(tmp_path, arch):
    source, has_ngm = zoo.model(arch).parent, arch in PRE_NORM
    found = ngm_onnx.inspect(source)
    assert (found.num_layers, found.has_encoder, found.why_no_ngm is None) == (4, True, has_ngm)
    done = transformed(source, tmp_path, **NGM if has_ngm else {})
    assert (bool(done.memory.ngm), done.why_no_ngm is None, done.left_out) == (has_ngm, has_ngm, [])
    assert (done.folder / "encoder_model.onnx").read_bytes() == (source / "encoder_model.onnx").read_bytes()
    report = ngm_onnx.verify(done.folder, zoo.checkpoint(arch), ["cpu"])
    assert report.failures == []
    cached = [row for row in report.comparisons if row.scenario == "cached decoding"]
    assert [row.graph for row in cached] == GRAPHS
    assert all(row.effect > max(100 * row.mix_error, 1) for row in cached)

    before, after = (json.loads((folder / "config.json").read_text()) for folder in (source, done.folder))
    section, key = before.get("decoder", before), "num_decoder_layers" if arch == "t5" else "decoder_layers"
    section[key] += 1
    after.pop("transformers.js_config")
    assert after == before


def test_genais_whisper_and_openvino(tmp_path):
    """OpenVINO cannot load Optimum's merged encoder-decoders, with a memory or without."""
    for form, runtime in (("genai-fp32", "cpu"), ("genai-fp16", "cpu"), ("genai-fp32", "openvino")):
        done = transformed(zoo.model("whisper-even", form), tmp_path, force=True, **NGM)
        report = ngm_onnx.verify(done.model, zoo.checkpoint("whisper-even"), [runtime])
        assert report.failures == [] and len(report.comparisons) >= 2


def test_a_post_norm_model_is_told_what_it_can_have(tmp_path):
    with pytest.raises(NgmError, match=r"post-norm.*give --corpus or --terms"):
        ngm_onnx.transform(zoo.model("bart").parent, tmp_path / "out")
    with pytest.raises(NgmError, match="add --no-ngm"):
        transformed(zoo.model("bart").parent, tmp_path, scale=1)


def test_one_half_of_a_decoder_brings_the_other(tmp_path):
    done = transformed(zoo.model("t5").with_name("decoder_with_past_model.onnx"), tmp_path)
    assert (done.other_graphs, done.left_out) == ({"decoder_model.onnx": None}, ["decoder_model_merged.onnx"])
    answers = [ngm_onnx.generate(model, "a cat").token_ids for model in (done.folder, zoo.model("t5").parent)]
    whole = transformed(zoo.model("t5").parent, tmp_path, force=True)
    assert answers[0] == ngm_onnx.generate(whole.folder, "a cat").token_ids != answers[1]


def test_a_fault_in_a_graph_that_is_not_the_first_fails_verify(tmp_path):
    done = transformed(zoo.model("t5").parent, tmp_path)
    model = ir.load(later := done.folder / "decoder_with_past_model.onnx")
    (append,) = model.graph.inputs[-2].consumers()
    model.graph.insert_before(
        append, forget := ir.node("Sub", [append.inputs[0]] * 2, name="ngm_onnx/forget")
    )
    append.replace_input_with(0, forget.outputs[0])
    ir.save(model, later)
    failures = ngm_onnx.verify(done.folder, runtimes=["cpu"]).failures
    assert failures and all(line.startswith("decoder_model.onnx, cpu, c") for line in failures)


@pytest.mark.parametrize("terms", [False, True])
def test_marks_neither_break_a_match_nor_change(tmp_path, terms):
    source = zoo.model("whisper").parent
    done = transformed(source, tmp_path, ngm=False, **{"corpus": None} if terms else {"terms": None})
    text = ngm_onnx.Generator(source).chat.tokenizer.encode(f" {TEXT[:30]}", add_special_tokens=False).ids
    ids = [*TRANSCRIPT[:3], TIMESTAMP, *text[:7], TIMESTAMP + 50, TIMESTAMP + 50, *text[7:]]
    base, ours = heard(source, ids), heard(done.folder, ids)
    np.testing.assert_array_equal(ours[:, END:], base[:, END:])
    if not terms:
        np.testing.assert_allclose(log_softmax(ours)[:, END:], log_softmax(base)[:, END:], atol=1e-4)
    # With the same logits to start from, only the text before decides what is added.
    flat = shutil.copytree(source, tmp_path / "flat")
    _ignore_input(flat / GRAPHS[0])
    done = transformed(
        flat / GRAPHS[0], tmp_path, ngm=False, force=True, **{"corpus": None} if terms else {"terms": None}
    )
    marked, plain = heard(done.model, ids), heard(done.model, [TRANSCRIPT[0], *text])
    np.testing.assert_allclose(marked[-len(text[7:]) - 1 :], plain[7:], atol=1e-4)
    assert np.abs(plain[7:] - plain[0]).max() > 1


def _ignore_input(graph):
    """The model then gives the same logits everywhere."""
    model = ir.load(graph)
    for name, value in model.graph.initializers.items():
        if "decoder.layer_norm.weight" in name:
            value.const_value = ir.tensor(0 * value.const_value.numpy(), name=name)
    ir.save(model, graph)


def test_a_new_corpus_keeps_the_terms_and_new_terms_keep_the_corpus(tmp_path):
    source, ids = zoo.model("whisper").parent, [*TRANSCRIPT, *range(300, 320)]
    both = transformed(source, tmp_path)
    for first, second in (("corpus", "terms"), ("terms", "corpus")):
        (tmp_path / first).mkdir()
        one = transformed(source, tmp_path, output=tmp_path / first / "one", **{second: None})
        two = transformed(one.folder, tmp_path, output=tmp_path / first / "two", **{first: None})
        assert two.memory == both.memory
        np.testing.assert_array_equal(heard(two.folder, ids), heard(both.folder, ids))
        for name in ("config.json", "ngm_onnx.documents.json"):
            assert json.loads((two.folder / name).read_text()) == json.loads((both.folder / name).read_text())


def test_line_breaks_in_a_corpus_make_no_difference_to_speech(tmp_path):
    source = zoo.model("whisper").parent
    plain = hashes(transformed(source, tmp_path).folder)
    (tmp_path / "corpus.txt").write_text(TEXT.replace(" ", "\r\n  ") + "\n")
    assert hashes(transformed(source, tmp_path, force=True).folder) == plain


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["tokens", "in_n_layer_self_k_cache"], "sherpa-onnx"),
        (["input_ids", "cache_indirection"], "GenAI's shared cache"),
        (["input_ids", "decoder_input_ids"], "both an encoder and a decoder"),
    ],
)
def test_a_host_that_cannot_carry_the_history_is_named(tmp_path, names, reason):
    node = ir.node("Add", [ir.val(name, ir.DataType.INT64) for name in names], outputs=[ir.val("logits")])
    graph = ir.Graph(node.inputs, node.outputs, nodes=[node], opset_imports={"": 18})
    ir.save(ir.Model(graph, ir_version=10), tmp_path / "decoder.onnx")
    with pytest.raises(NgmError, match=reason):
        ngm_onnx.transform(tmp_path / "decoder.onnx")


def test_what_needs_a_text_alone_is_refused(tmp_path):
    source = zoo.model("t5").parent
    with pytest.raises(NgmError, match="an encoder-decoder cannot"):
        transformed(source, tmp_path, neighbours=True)
    (tmp_path / "corpus.txt").write_text(TEXT * 3)
    with pytest.raises(NgmError, match="needs a source"):
        ngm_onnx.tune(source, tmp_path / "corpus.txt")


@pytest.mark.parametrize("arch", ["whisper", "t5", "trocr"])
def test_export(tmp_path, arch):
    folder = ngm_onnx.export(zoo.checkpoint(arch), tmp_path / "out")
    assert {*GRAPHS, "encoder_model.onnx", "tokenizer.json"} <= {path.name for path in folder.iterdir()}
    assert ngm_onnx.inspect(folder).has_encoder


def test_a_corpus_starts_no_transcript_and_keeps_no_loop_going(tmp_path):
    source = zoo.model("whisper").parent
    done = transformed(source, tmp_path, ngm=False, terms=None)
    text = ngm_onnx.Generator(source).chat.tokenize(f" {TEXT}", False)[:4]
    added = np.abs(
        heard(done.folder, [*TRANSCRIPT, *text * 3]) - heard(source, [*TRANSCRIPT, *text * 3])
    ).max(1)
    assert (added > 0).tolist() == [False] * len(TRANSCRIPT) + [True] * 6 + [False] * 6


def test_a_tokens_traits_count_it_in_any_case(tmp_path):
    tokenizer = ngm_onnx.Generator(source := zoo.model("whisper").parent).chat.tokenizer
    small, capital, spaced = map(tokenizer.token_to_id, ["a", "A", "Ġa"])
    tokens = np.array([SEPARATOR, small, capital, spaced, small, SEPARATOR])
    traits = dict(
        zip(speech.TRAITS, speech.traits_of(Spelling(source, 600), tokens)[[capital, spaced]].T, strict=True)
    )
    counts = {name: (np.exp(traits[name]) - 0.3).round().tolist() for name in ("as_word_end", "as_fragment")}
    assert counts == {"as_word_end": [2, 0], "as_fragment": [1, 1]}
    assert [traits[name].tolist() for name in ("starts_word", "capital", "length")] == [
        [0, 1],
        [1, 0],
        [1, 1],
    ]


def test_any_suffix_and_precisions_that_were_never_downloaded(tmp_path):
    source = zoo.copy("t5", "optimum", tmp_path / "t5").parent
    for graph in list(source.glob("*.onnx")):
        graph.with_stem(f"{graph.stem}_q4").write_text("version https://git-lfs.github.com/spec/v1")
        graph.rename(graph.with_stem(f"{graph.stem}_int4-v2"))
    done = transformed(source, tmp_path)
    made = {path.name for path in done.folder.glob("*.onnx")}
    assert made == {path.name for path in source.glob("*_int4-v2.onnx")} and len(made) == 4
    assert sum("Git LFS pointer" in str(problem) for problem in done.other_graphs.values()) == 4
    assert ngm_onnx.verify(done.folder, runtimes=["cpu"]).passed


def test_a_corpus_lifts_no_token_far_over_the_models_own_choice(tmp_path, monkeypatch):
    source = zoo.model("whisper").parent
    ids = [*TRANSCRIPT, *ngm_onnx.Generator(source).chat.tokenize(f" {TEXT}", False)]
    base = heard(source, ids)
    own, is_text = base.argmax(1), base.argmax(1) < END

    def largest_lift():
        added = heard(transformed(source, tmp_path, ngm=False, terms=None, force=True).folder, ids) - base
        lifts = np.where(added != 0, added - added[np.arange(len(ids)), own, None], 0)
        return lifts[is_text].max()

    assert largest_lift() == pytest.approx(4, abs=1e-3)
    monkeypatch.setattr(speech, "REACH", 1.0)
    assert largest_lift() == pytest.approx(1, abs=1e-3)
