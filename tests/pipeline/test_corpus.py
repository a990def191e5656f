"""`transform --corpus` as a user meets it: from texts, replaced, pruned, turned down, quantised."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.quantization import quantize_dynamic

import ngm_onnx
from ngm_onnx import NgmError
from ngm_onnx.cli import main
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.generation.sources import Sources
from ngm_onnx.measure import corpus_reference
from tests.driver import Driver
from tests.measure import texts
from tests.parity import NGM, log_softmax
from tests.pipeline.test_files import hashes

FIRST, SECOND = np.random.default_rng(0).integers(3, 512, (2, 4, 120))
IDS = [*FIRST[0, :20], *SECOND[1, :20]]


@pytest.fixture
def model(tmp_path):
    return texts.with_word_tokens(tmp_path / "model")


@pytest.fixture
def notes(tmp_path):
    for name, documents in (("first", FIRST), ("second", SECOND)):
        (tmp_path / "notes" / name).mkdir(parents=True)
        for number, ids in enumerate(documents):
            (tmp_path / "notes" / name / f"{number}.txt").write_text(texts.words(ids))
    return tmp_path / "notes"


def logits(done):
    return Driver(done.model).logits([IDS])[0]


def test_texts_indexes_and_any_mix_of_them_give_one_model(model, notes, tmp_path, capsys):
    whole = ngm_onnx.build_index(notes, model, tmp_path / "whole")
    first = ngm_onnx.build_index(notes / "first", model, tmp_path / "first")
    wanted = ngm_onnx.transform(model, tmp_path / "wanted", corpus=whole.path)
    for number, sources in enumerate([[notes], [first.path, notes / "second"]]):
        options = [word for source in sources for word in ("--corpus", str(source))]
        assert main(["transform", str(model), "-o", str(tmp_path / str(number)), *options]) == 0
        assert "960 tokens in 8 documents" in capsys.readouterr().out
        assert hashes(tmp_path / str(number)) == hashes(wanted.folder)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in wanted.folder.iterdir())


@pytest.mark.parametrize("form", ["optimum", "optimum-merged", "genai-fp32"])
def test_a_new_corpus_replaces_the_old_and_ships_no_weights(notes, tmp_path, form):
    model = texts.with_word_tokens(tmp_path / "model", form=form)
    settings = {"strength": 0.5, "adjustable": True, **NGM}
    old = ngm_onnx.transform(model, tmp_path / "old", corpus=notes / "first", **settings)
    new = ngm_onnx.transform(old.folder, tmp_path / "new", corpus=notes / "second")
    fresh = ngm_onnx.transform(model, tmp_path / "fresh", corpus=notes / "second", **settings)
    assert new.memory == fresh.memory
    np.testing.assert_array_equal(logits(new), logits(fresh))
    changed = {
        name.name for name, digest in hashes(new.folder).items() if hashes(old.folder).get(name) != digest
    }
    assert (
        changed <= {new.model.name, new.tables.name, "ngm_onnx.documents.json"} and new.tables.name in changed
    )
    assert new.model.stat().st_size < 0.7 * sum(path.stat().st_size for path in model.parent.glob("*.onnx*"))
    assert not any(FIRST[0].astype("f").tobytes() in path.read_bytes() for path in new.folder.iterdir())


def test_strength_scales_what_is_added(model, notes, tmp_path):
    def with_strength(name, **options):
        return ngm_onnx.transform(model, tmp_path / name, corpus=notes, ngm=False, **options)

    base, whole = Driver(model).logits([IDS])[0], logits(with_strength("whole"))
    assert np.abs(whole - base).max() > 1
    np.testing.assert_allclose(logits(with_strength("half", strength=0.5)), (base + whole) / 2, atol=1e-5)
    off = with_strength("off", strength=0)
    assert off.corpus_switched_off and off.tables is None

    graph = Driver(with_strength("adjustable", strength=0, adjustable=True).model)
    feeds = graph.feeds([IDS], [[1] * len(IDS)], graph.empty_cache(1))
    np.testing.assert_array_equal(graph.session.run(["logits"], feeds)[0][0], base)
    np.testing.assert_allclose(
        graph.session.run(["logits"], feeds | {"ngm_onnx.strength": np.array(1, "f")})[0][0], whole, atol=1e-5
    )


def test_generate_sets_the_strength_for_each_request_and_names_its_sources(model, notes, tmp_path, capsys):
    certain = ngm_onnx.Recipe(None, ngm_onnx.CorpusWeights(bias=9))
    generator = ngm_onnx.Generator(
        ngm_onnx.transform(model, tmp_path / "out", corpus=notes, recipe=certain).folder
    )
    prompt, options = SECOND[2, :9].tolist(), {"max_new_tokens": 12, "stop_ids": (), "sources": True}
    off = generator.generate(prompt, strength=0, **options)
    assert off.token_ids == ngm_onnx.generate(model, prompt, max_new_tokens=12, stop_ids=()).token_ids
    assert off.sources == []
    assert generator.generate(prompt, **options).token_ids == SECOND[2, 9:21].tolist()
    assert (
        main(
            [
                "generate",
                str(tmp_path / "out"),
                texts.words(prompt),
                "--raw",
                "--max-new-tokens=5",
                "--sources",
                "--json",
            ]
        )
        == 0
    )
    (source,) = json.loads(capsys.readouterr().out)["sources"]
    assert (source["text"], source["document"]) == (" " + texts.words(SECOND[2, 9:14]), "second/2.txt")
    for option in ({"strength": 1}, {"sources": True}):
        with pytest.raises(NgmError, match="corpus"):
            ngm_onnx.generate(model, prompt, **option)


@pytest.mark.parametrize("size", ["60KB", "0.2 MB"])
def test_a_corpus_is_pruned_to_its_budget(model, tmp_path, size):
    text = texts.write(tmp_path / "text.jsonl", np.random.default_rng(0).zipf(1.3, (300, 100)) % 512)
    done, budget = (
        ngm_onnx.transform(model, tmp_path / "out", corpus=text, corpus_size=size),
        {"60KB": 6e4, "0.2 MB": 2e5}[size],
    )
    assert 0.8 * budget < done.tables.stat().st_size <= budget
    numbers = [
        int(name.partition(":")[2])
        for name in json.loads((done.folder / "ngm_onnx.documents.json").read_text())["documents"]
    ]
    assert min(numbers) < 60 and max(numbers) > 240


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"strength": 2}, "--strength takes --corpus"),
        ({"neighbours": True}, "--neighbours takes --corpus"),
        ({"corpus": True, "strength": -1}, "0 or more"),
        ({"corpus": True, "corpus_size": "lots"}, "like 200MB"),
        ({"corpus": True, "corpus_size": 100}, "too small"),
    ],
)
def test_refusals(model, notes, tmp_path, options, reason):
    with pytest.raises(NgmError, match=reason):
        ngm_onnx.transform(
            model, tmp_path / "out", **options | ({"corpus": notes} if "corpus" in options else {})
        )


def int4(source, target):
    config = nbits.DefaultWeightOnlyQuantConfig(32, True, op_types_to_quantize=("MatMul", "Gather"))
    quantiser = nbits.MatMulNBitsQuantizer(onnx.load(source), algo_config=config)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


@pytest.mark.parametrize("neighbours", [False, True])
@pytest.mark.parametrize("quantise", [int4, quantize_dynamic])
def test_a_quantiser_leaves_the_memory_exact(model, notes, tmp_path, quantise, neighbours):
    """The quantised model adds to its own logits what the reference says."""
    done = ngm_onnx.transform(model, tmp_path / "out", corpus=notes, adjustable=True, neighbours=neighbours)
    quantise(done.model, shutil.copytree(done.folder, tmp_path / "small") / "small.onnx")
    small = onnx.load(tmp_path / "small/small.onnx")
    assert {"MatMulNBits", "MatMulInteger"} & {node.op_type for node in small.graph.node}
    (state,) = [node.input[0] for node in small.graph.node if "/project/Sub" in node.name] or ["logits"]
    small.graph.output.extend([onnx.ValueInfoProto(name=state)] * neighbours)
    onnx.save(small, tmp_path / "small/small.onnx")
    graph = Driver(tmp_path / "small/small.onnx")
    feeds = graph.feeds([IDS], [[1] * len(IDS)], graph.empty_cache(1))
    base, states = graph.session.run(["logits", state], feeds | {"ngm_onnx.strength": np.array(0, "f")})
    actual = log_softmax(graph.session.run(["logits"], feeds)[0][0])
    np.testing.assert_allclose(
        actual, corpus_reference.mix(done.model, np.array(IDS), base[0], states[0]), atol=2e-3
    )
    assert np.abs(actual - log_softmax(base[0])).max() > 1


def test_the_old_text_goes_even_if_another_tool_saved_it_among_the_weights(model, notes, tmp_path):
    old = ngm_onnx.transform(model, tmp_path / "old", corpus=notes / "first")
    onnx.save(onnx.load(old.model), old.model, save_as_external_data=True, location="all.bin")
    text = FIRST[0].astype("f").tobytes()
    assert text in (old.folder / "all.bin").read_bytes()
    new = ngm_onnx.transform(old.folder, tmp_path / "new", corpus=notes / "second")
    assert not any(text in path.read_bytes() for path in new.folder.iterdir())
    fresh = ngm_onnx.transform(model, tmp_path / "fresh", corpus=notes / "second")
    np.testing.assert_array_equal(logits(new), logits(fresh))


def test_a_replacement_keeps_the_size_and_may_turn_neighbours_on_and_off(model, notes, tmp_path):
    done = ngm_onnx.transform(model, tmp_path / "first", corpus=notes, corpus_size="3MB")
    for neighbours in (True, False):
        done = ngm_onnx.transform(
            done.folder, tmp_path / str(neighbours), corpus=notes, neighbours=neighbours
        )
        assert (done.memory.corpus["neighbours"], done.memory.corpus["pruned_to"]) == (neighbours, "3MB")


def test_the_names_of_another_corpus_are_not_used(model, notes, tmp_path):
    old, new = (
        ngm_onnx.transform(model, tmp_path / name, corpus=notes / name) for name in ("first", "second")
    )

    def source():
        return Sources(ModelFiles.find(new.folder)).of([], SECOND[1, :20].tolist())[0].document

    assert source() == "1.txt"
    shutil.copy(old.folder / "ngm_onnx.documents.json", new.folder)
    assert source() == "document 1"


def test_no_absolute_path_is_kept_beside_a_relative_one(model, notes, tmp_path, monkeypatch):
    monkeypatch.chdir(notes)
    done = ngm_onnx.transform(model, tmp_path / "out", corpus=[notes / "first/0.txt", Path("second/1.txt")])
    assert json.loads((done.folder / "ngm_onnx.documents.json").read_text())["documents"] == [
        "0.txt",
        "1.txt",
    ]


def test_an_index_that_is_built_again_loses_its_keys(model, notes, tmp_path):
    index = ngm_onnx.build_index(notes / "first", model, tmp_path / "index").path
    ngm_onnx.transform(model, tmp_path / "out", corpus=index, neighbours=True)
    assert list(index.glob("keys-*"))
    ngm_onnx.build_index(notes / "second", model, index, force=True)
    assert not list(index.glob("keys-*"))


@pytest.mark.parametrize(("corpus", "cause"), [([], "empty list"), ("nope.txt", "does not exist")])
def test_a_corpus_that_is_not_there_is_refused_even_at_strength_0(model, tmp_path, corpus, cause):
    with pytest.raises(NgmError, match=cause):
        ngm_onnx.transform(model, tmp_path / "out", corpus=corpus, strength=0)


def test_the_prompt_outranks_the_corpus(model, notes, tmp_path):
    path = ngm_onnx.transform(model, tmp_path / "out", corpus=notes, ngm=False).model
    start, in_corpus, other = FIRST[0, :8].tolist(), FIRST[0, 8], 2

    def boost(stated):
        ids = [*start, stated, *start]
        return (Driver(path).logits([ids]) - Driver(model).logits([ids]))[0, -1, in_corpus]

    assert boost(other) < boost(in_corpus) - 2
