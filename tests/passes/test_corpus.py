"""The corpus memory inside the graph, against the index and against a scan of the corpus."""

import json

import numpy as np
import onnx_ir as ir
import pytest

import ngm_onnx
from ngm_onnx.corpus import tables, tree
from ngm_onnx.measure import corpus_reference
from ngm_onnx.measure.tune import fitting
from ngm_onnx.measure.tune.evidence import Observer
from ngm_onnx.passes.corpus import scorer
from ngm_onnx.passes.settings import Network
from tests import zoo
from tests.driver import Driver
from tests.parity import FP16, FP32, NGM, assert_parity, expected, log_softmax

RNG = np.random.default_rng(0)
RARE = RNG.integers(4, 512, 300)
# Four common tokens make matches of every count. There are repeats, an empty document and a tiny one.
DOCUMENTS = [RNG.integers(0, 4, RNG.integers(300)) for _ in range(40)] + [RARE, RARE[:50], [], [7]]
IDS = [*RARE[30:55], *RNG.integers(0, 4, 20), *RARE[-3:], *RARE[:3], *DOCUMENTS[0][-4:], 7, 1]


def index_of(documents, folder, arch="llama"):
    named = [(str(number), ids) for number, ids in enumerate(documents)]
    return ngm_onnx.build_index_from_ids(named, zoo.model(arch), folder / "index")


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return index_of(DOCUMENTS, tmp_path_factory.mktemp("corpus"))


def with_corpus(index, folder, form="optimum", **options):
    return ngm_onnx.transform(zoo.model("llama", form), folder / "out", corpus=index.path, **options).model


def wanted(path, ids, base_logits):
    return corpus_reference.mix(path, np.array(ids), base_logits), log_softmax(base_logits)


@pytest.mark.parametrize("seed", range(8))
def test_below_the_caps_the_graph_mixes_in_exactly_what_the_index_gives(tmp_path, seed):
    rng = np.random.default_rng(seed)
    size = [1, 31, 32, 33, 64, 500, 4000, 40_000][seed]  # around a block's edge; trees of one and two levels
    documents = np.array_split(rng.integers(0, 3 + seed, size), 1 + size // 200)
    index, half = index_of(documents, tmp_path), ngm_onnx.CorpusWeights(*[0] * 7)
    path = with_corpus(index, tmp_path, recipe=ngm_onnx.Recipe(None, half))
    ids = [*documents[0][:30], 400, *rng.integers(0, 4 + seed, 60)]
    base, mixed = (np.exp(log_softmax(Driver(p).logits([ids])[0])) for p in (zoo.model("llama"), path))
    exact = 0
    for t in range(len(ids)):
        found = index.next(ids[: t + 1][-tables.MAX_LENGTH :])
        if found.length == 0:
            np.testing.assert_allclose(mixed[t], base[t], atol=1e-6)
        elif found.total <= scorer.MIXTURE.followers:
            corpus = np.bincount(found.tokens, found.counts / found.total, len(base[t]))
            np.testing.assert_allclose(mixed[t], (base[t] + corpus) / 2, atol=1e-5)
            exact += 1
    assert exact >= 30 or size == 1


@pytest.mark.parametrize("mixture", [None, ngm_onnx.CorpusWeights()], ids=["network", "mixture"])
@pytest.mark.parametrize(
    ("size", "fanout", "levels"), [(1, 96, 1), (70, 96, 1), (3000, 96, 2), (3000, 4, 4), (40_000, 5, 5)]
)
def test_the_search_finds_what_a_scan_does_in_trees_of_any_depth(
    tmp_path, monkeypatch, size, fanout, levels, mixture
):
    """A Zipfian text with passages that it repeats 40 and 70 times, and many short documents."""
    monkeypatch.setattr(tree, "_MAX_FANOUT", fanout)
    rng = np.random.default_rng(size)
    documents = np.array_split(rng.zipf(1.6, size) % 500, 1 + size // 50)
    documents += ([RARE[:25]] * 40 + [RARE[15:45]] * 70) * (size > 100)
    path = with_corpus(index_of(documents, tmp_path), tmp_path, recipe=ngm_onnx.Recipe(None, mixture))
    text = np.concatenate(documents)
    ids = [
        *RARE[:50],
        *(id_ for at in rng.integers(size, size=25) for id_ in text[at:][: rng.integers(20)]),
        511,
        *text[:9],
    ]
    assert mixture or sum("/level." in name for name in ir.load(path).graph.initializers) >= levels
    actual, (reference, base) = (
        log_softmax(Driver(path).logits([ids])[0]),
        wanted(path, ids, expected("llama", ids)[1]),
    )
    np.testing.assert_allclose(actual, reference, atol=2e-3)
    assert size == 1 or np.abs(reference - base).max() > 0.2


@pytest.mark.parametrize(
    "form", ["optimum", "optimum-merged", "optimum-opset14", "genai-fp32", "transformers-js"]
)
def test_both_memories_however_the_tokens_are_fed(index, tmp_path, form):
    path = with_corpus(index, tmp_path, form, **NGM)
    reference, graph = wanted(path, IDS, expected("llama", IDS)[0]), Driver(path)
    for chunks in (None, [1] * len(IDS), [3, 20, 1, len(IDS) - 24]):
        assert_parity(log_softmax(graph.logits([IDS], chunks=chunks)[0]), reference)


def test_no_cache_and_fp16(index, tmp_path):
    for form, tolerance in (("optimum-nocache", FP32), ("genai-fp16", FP16), ("optimum-fp16", FP16)):
        path = with_corpus(index, tmp_path, form, ngm=False, force=True)
        logits = Driver(path).logits([IDS])[0].astype(np.float32)
        assert_parity(log_softmax(logits), wanted(path, IDS, expected("llama", IDS)[1]), tolerance)


def test_a_model_with_last_position_logits(index, tmp_path):
    path = with_corpus(index, tmp_path, "genai-last-logits", ngm=False)
    reference = np.array(wanted(path, IDS[:20], expected("llama", IDS[:20])[1]))
    assert_parity(log_softmax(Driver(path).logits([IDS[:20]], chunks=[12, 8])[0]), reference[:, [11, 19]])


def test_padding_inside_a_row_does_not_break_a_match(index, tmp_path):
    path, mask = with_corpus(index, tmp_path, ngm=False), np.ones((2, 50), np.int64)
    mask[0, :30] = mask[1, 10:40] = 0
    rows = np.zeros_like(mask)
    rows[mask == 1] = IDS[:20] * 2
    logits = Driver(path).logits(rows, mask, chunks=[35, 6, 9])[mask == 1].reshape(2, 20, -1)
    for row in logits:
        assert_parity(log_softmax(row), wanted(path, IDS[:20], expected("llama", IDS[:20])[1]))


def test_tuning_sees_the_losses_that_the_graph_gives(tmp_path):
    index, ids = index_of([RARE, RARE[10:40]], tmp_path), np.array([*RARE[:25], 1, *RARE[100:110]])
    graph = log_softmax(Driver(with_corpus(index, tmp_path, ngm=False)).logits([ids])[0])
    seen = Observer(zoo.model("llama"), None, ngm_onnx.CorpusPass(index)).observe(ids)
    losses = fitting.losses(seen, scorer.default_weights(Network.COUNTS))
    np.testing.assert_allclose(losses, -graph[np.arange(len(ids) - 1), ids[1:]], atol=FP32)


def test_only_standard_operators_and_no_control_flow(index, tmp_path):
    added = [n for n in ir.load(with_corpus(index, tmp_path)).graph if n.name.startswith("ngm_onnx/")]
    assert {node.domain for node in added} == {""}
    assert not {node.op_type for node in added} & {"If", "Loop", "Scan"}


def test_refusals(index, tmp_path):
    def refused(model, reason):
        with pytest.raises(ngm_onnx.NgmError, match=reason):
            ngm_onnx.transform(model, tmp_path / "out", corpus=index.path)
        assert not (tmp_path / "out").exists()

    other = zoo.copy("llama", "optimum", tmp_path / "other")
    tokenizer = other.with_name("tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace('"vocab": {', '"vocab": {"new token": 9999,'))
    refused(other, "another tokenizer")
    refused(zoo.model("llama", "genai-embeds"), "never sees token ids")


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_a_token_that_the_model_masks_stays_masked(index, tmp_path, mask):
    model = ir.load(source := zoo.copy("llama", "optimum", tmp_path / "source"))
    logits, banned = model.graph.outputs[0], np.isin(np.arange(512), [1, RARE[40]])
    model.graph.register_initializer(
        bias := ir.val("bias", const_value=ir.tensor(np.where(banned, mask, 0).astype("f")))
    )
    logits.name = "unmasked"
    model.graph.append(
        masked := ir.node("Add", [logits, bias], outputs=[ir.val("logits", logits.dtype, logits.shape)])
    )
    model.graph.outputs[0] = masked.outputs[0]
    ir.save(model, source)
    path = ngm_onnx.transform(source, tmp_path / "out", corpus=index.path, ngm=False).model
    actual = log_softmax(Driver(path).logits([IDS])[0])
    assert (actual[:, banned] < -9000).all()
    assert_parity(
        actual[:, ~banned], np.array(wanted(path, IDS, Driver(source).logits([IDS])[0]))[..., ~banned]
    )
    assert ngm_onnx.verify(path, runtimes=["cpu"]).passed


@pytest.mark.parametrize("ngm", [None, ngm_onnx.NgmSettings()])
def test_a_corpus_that_is_switched_off_stays_out_of_the_model(index, tmp_path, ngm):
    recipe = ngm_onnx.Recipe(ngm, ngm_onnx.CorpusWeights(bias=-1000))
    done = ngm_onnx.transform(zoo.model("llama"), tmp_path / "off", corpus=index.path, recipe=recipe)
    assert done.corpus_switched_off and done.memory.corpus is None
    text = RARE.astype(np.float32).tobytes()
    assert not any(text in path.read_bytes() for path in done.folder.iterdir())
    assert any(text in path.read_bytes() for path in with_corpus(index, tmp_path).parent.iterdir())


def test_weights_with_no_corpus_are_refused(tmp_path):
    recipe = ngm_onnx.Recipe(corpus=ngm_onnx.CorpusWeights(bias=-5))
    with pytest.raises(ngm_onnx.NgmError, match="give it with --corpus"):
        ngm_onnx.transform(zoo.model("llama"), tmp_path / "out", recipe=recipe)


def test_an_index_is_tokenized_again_for_a_tokenizer_that_splits_differently(tmp_path):
    source, text = zoo.copy("llama", "optimum", tmp_path / "source"), tmp_path / "text.jsonl"
    text.write_text('{"text": "the cat ate 12 treats"}\n{"text": ""}\n{"text": " né là"}', encoding="utf-8")
    foreign = ngm_onnx.build_index(text, source, tmp_path / "foreign")
    rules = json.loads(source.with_name("tokenizer.json").read_text())
    rules["model"]["merges"] = rules["model"]["merges"][16:]
    source.with_name("tokenizer.json").write_text(json.dumps(rules))
    own = ngm_onnx.build_index(text, source, tmp_path / "own")
    assert own.num_tokens > foreign.num_tokens
    first, second = (ngm_onnx.transform(source, f"{i.path}-ngm", corpus=i.path).model for i in (foreign, own))
    assert (
        first.with_name("model.onnx_data_1").read_bytes()
        == second.with_name("model.onnx_data_1").read_bytes()
    )


@pytest.mark.parametrize("form", ["optimum", "optimum-nocache"])
def test_the_corpus_memory_needs_no_layers(tmp_path, form):
    """A post-norm model has no place for NGM."""
    index, source = index_of(DOCUMENTS, tmp_path), zoo.model("opt-post-norm", form)
    path = ngm_onnx.transform(source, tmp_path / "out", corpus=index.path, ngm=False).model
    assert_parity(
        log_softmax(Driver(path).logits([IDS])[0]), wanted(path, IDS, Driver(source).logits([IDS])[0])
    )
    assert ngm_onnx.verify(path, runtimes=["cpu"]).passed
