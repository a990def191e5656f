"""A list of terms inside the graph, against a scan of the list."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ngm_onnx
from ngm_onnx import NgmError
from ngm_onnx.corpus.terms import TermTables
from ngm_onnx.measure import corpus_reference
from ngm_onnx.text import terms as reading
from ngm_onnx.text.tokens import encode, load_tokenizer
from tests import zoo
from tests.driver import Driver
from tests.parity import FP16, FP32, assert_parity, log_softmax
from tests.pipeline.test_files import hashes
from tests.speech import TEXT, transformed


def ids_of(text):
    return encode(load_tokenizer(zoo.model("llama")), text)


@pytest.mark.parametrize("corpus", [False, True])
@pytest.mark.parametrize("form", ["optimum", "optimum-merged", "optimum-nocache", "genai-fp32", "genai-fp16"])
def test_however_the_tokens_are_fed(tmp_path, form, corpus):
    source, ids = zoo.model("llama", form), ids_of(TEXT[:45] + " (HbA1c")
    path = transformed(source, tmp_path, ngm=False, **{} if corpus else {"corpus": None}).model
    base, graph = Driver(source).logits([ids])[0].astype("f"), Driver(path)
    wanted = corpus_reference.mix(path, np.array(ids), base), log_softmax(base)
    for chunks in [None, *[[1] * len(ids)] * bool(graph.empty_cache(1))]:
        actual = log_softmax(graph.logits([ids], chunks=chunks)[0].astype("f"))
        assert_parity(actual, wanted, FP16 if "fp16" in form else FP32)


def test_each_token_of_a_term_is_raised_in_any_case_and_no_other(tmp_path):
    (tmp_path / "terms.txt").write_text("warfarin")
    path = transformed(zoo.model("llama"), tmp_path, corpus=None, ngm=False).model
    graphs = Driver(path), Driver(zoo.model("llama"))

    def boosts(text):
        ids = ids_of(text)
        added = np.subtract(*(graph.logits([ids])[0] for graph in graphs))
        return added[np.arange(len(ids) - 1), ids[1:]], added

    for text in ("a warfarin", "a Warfarin", "a WARFARIN"):
        assert (boosts(text)[0][1:] > 0).all()
    assert (boosts("a warfarin")[0] > 0).all() and boosts("a warfarin")[0][-1] > 3
    assert boosts("a (warfarin")[0][-1] > 2 and boosts("a garfarin")[0][-1] == 0
    assert np.count_nonzero(boosts("a warfarin")[1][-1]) <= 3  # only the starts, once it is complete


def test_a_term_is_not_started_again_at_once(tmp_path):
    (tmp_path / "terms.txt").write_text("warfarin")
    path = transformed(zoo.model("llama"), tmp_path, corpus=None, ngm=False).model
    first, ids = ids_of(" warfarin")[0], [*ids_of(" warfarin"), *[7] * 8]
    added = (Driver(path).logits([ids]) - Driver(zoo.model("llama")).logits([ids]))[0, :, first]
    assert np.abs(added[:8]).max() < 1e-5 and added[8:].min() > 0.05


def test_a_list_as_people_save_it_gives_the_same_model(tmp_path):
    (tmp_path / "terms.txt").write_text("café noir\niPhone\nwarfarin")
    clean = hashes(transformed(zoo.model("llama"), tmp_path, corpus=None).folder)
    messy = "\ufeff# our drugs\r\nWARFARIN \r\n\r\n\tCafe\u0301  Noir\r\niPhone\r\nWarfarin\r\n"
    (tmp_path / "terms.txt").write_bytes(messy.encode())
    assert hashes(transformed(zoo.model("llama"), tmp_path, corpus=None, force=True).folder) == clean


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("\n \n", "no terms"),
        ("a, b, c", "line 1: this looks like a list"),
        ("a\t2.0", "or a table"),
        ("x" * 201, "line 1: a term has at most"),
        ("a\nb\nc\nd", "over 3 terms"),
    ],
)
def test_refusals(tmp_path, monkeypatch, content, reason):
    monkeypatch.setattr(reading, "MAX_TERMS", 3)
    (tmp_path / "terms.txt").write_text(content)
    with pytest.raises(NgmError, match=reason):
        transformed(zoo.model("llama"), tmp_path)


def test_strength_and_last_position_logits(tmp_path):
    path = transformed(zoo.model("llama", "genai-last-logits"), tmp_path, strength=0.5, adjustable=True).model
    assert ngm_onnx.verify(path, runtimes=["cpu"]).passed
    path = transformed(zoo.model("llama"), tmp_path, corpus=None, ngm=False, strength=3, force=True).model
    answers = [ngm_onnx.generate(path, "a metf", raw=True, strength=s, max_new_tokens=4) for s in (0, None)]
    assert answers[0].text == ngm_onnx.generate(zoo.model("llama"), "a metf", raw=True, max_new_tokens=4).text
    assert answers[0].text != answers[1].text
    assert transformed(zoo.model("llama"), tmp_path, corpus=None, strength=0, force=True).memory.terms is None


_TOKEN = st.integers(0, 4)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        st.lists(_TOKEN, max_size=4).map(tuple),
        st.dictionaries(_TOKEN, st.integers(1, 9), min_size=1),
        max_size=150,
    ),
    st.lists(_TOKEN, max_size=6),
)
def test_the_tree_leads_to_every_prefix_that_a_text_ends_in(boosts, text):
    tables = TermTables.of(boosts, 5)
    context, leaf = (*text[::-1], *[-1] * 4)[: tables.longest_prefix], 0
    for level in tables.levels:
        leaf = leaf * (level.shape[2] + 1) + sum(tuple(key) > context for key in level[leaf].T)
    found, entries = tables.starts.copy(), slice(tables.first[leaf, 0], tables.last[leaf, 0] + 1)
    found[tables.tokens[entries]] += tables.boosts[entries]
    ends = [boosts.get(tuple(text[start:]), {}) for start in range(len(text) + 1)]
    assert found.tolist() == [max(after.get(token, 0) for after in ends) for token in range(5)]


@pytest.mark.parametrize(
    "term", ["İzmir", "STRAßE", "iPhone", "WARFARIN", "New York", "Monro, Inc.", "1,2,3-triazole"]
)
def test_a_term_keeps_its_own_spelling(tmp_path, term):
    (path := tmp_path / "terms.txt").write_text(term, encoding="utf-8")
    assert term in reading.spellings(*reading.read_terms(path))
