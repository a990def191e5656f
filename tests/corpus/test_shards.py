"""Many shards give exactly what one does."""

import dataclasses
import random
import subprocess
import sys
import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest

import ngm_onnx
from ngm_onnx import Index, NgmError
from ngm_onnx.corpus import layout, pruning, tallies
from ngm_onnx.corpus.overlap import Overlap
from ngm_onnx.corpus.pruning import all_but, choose_passages, stretches
from ngm_onnx.corpus.tables import Plan, Tables
from ngm_onnx.generation.guessing import Guesser, spell
from ngm_onnx.measure.tune.corpus import hold_out
from ngm_onnx.pipeline.corpus import pruned
from tests.corpus.contents import documents_in, files_in


def corpus(seed, vocab_size=10):
    rng = np.random.default_rng(seed)
    documents = [(rng.zipf(1.5, rng.choice([0, 1, 12, 90])) % vocab_size).tolist() for _ in range(40)]
    return documents + documents[::3]


def plain(value):
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [*map(plain, value)] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("seed", range(3))
def test_every_use_agrees_with_one_shard(make, monkeypatch, seed):
    monkeypatch.setattr(tallies, "FREQUENT", 16)
    documents = corpus(seed)
    one, many = make(documents), make(documents, name="many", shard_tokens=[1, 100, 700][seed])
    assert one.num_shards == 1 < many.num_shards
    text = [id_ for ids in documents[:20] + corpus(9)[:5] for id_ in ids]
    contexts = [text[max(end - 20, 0) : end] for end in range(0, len(text), 17)]

    def uses(index):
        guesser = Guesser(index)
        with ExitStack() as temporary:
            held, rest, _ = hold_out(index, None, 300, seed, temporary)
            part, tables = pruned(index, "16KB", Plan({}, 8, 4), False, temporary)
            assert 0 < part.num_tokens < index.num_tokens
            yield held, documents_in(rest), documents_in(part), dataclasses.astuple(tables)
        yield index.documents(), index.tokens(), index.order()
        yield [dataclasses.astuple(Tables.of(index, Plan({}, 8, 4, spaced))) for spaced in (False, True)]
        yield Overlap(index).new_parts(np.array(text))
        for ids in contexts:
            yield index.next(ids), index.next(ids, 2), index.sample(ids, 2, 5), guesser.offers(spell(ids))
            yield index.generate(ids, 5, n=3, seed=seed), index.search(ids[-2:] or [1], limit=7)

    for theirs, ours in zip(uses(one), uses(many), strict=True):
        assert plain(ours) == plain(theirs)


def test_a_model_is_the_same_from_one_shard_and_from_many(zoo, tmp_path):
    model, named = zoo.model("llama"), [(f"doc {at}", ids) for at, ids in enumerate(corpus(0, 500))]
    for name, size in (("one", None), ("many", 200)):
        index = ngm_onnx.build_index_from_ids(named, model, tmp_path / f"{name}.index", shard_tokens=size)
        ngm_onnx.transform(model, tmp_path / name, corpus=index.path, ngm=False)
    assert files_in(tmp_path / "many") == files_in(tmp_path / "one")


def test_and_and_or_agree_with_brute_force(make):
    documents, rng = corpus(0), random.Random(0)
    index = make(documents, shard_tokens=300)

    def starts(ids, phrase):
        return [at for at in range(len(ids)) if tuple(ids[at : at + len(phrase)]) == phrase]

    for _ in range(60):
        clauses = [
            [tuple(rng.choices(range(6), k=rng.randint(1, 3))) for _ in range(rng.randint(1, 3))]
            for _ in range(rng.randint(1, 3))
        ]
        wanted = []
        for number, ids in enumerate(documents):
            if all(any(starts(ids, phrase) for phrase in clause) for clause in clauses):
                found = [at for phrase in set().union(*clauses) for at in starts(ids, phrase)]
                wanted.append((number, f"doc {number}", len(found), min(found)))
        found = index.search_all(clauses, limit=9)
        assert (found.occurrences, found.documents) == (sum(hit[2] for hit in wanted), len(wanted))
        assert [hit[:4] for hit in found.hits] == wanted[:9]
    for clauses in ([], [[]], ["w1", "w2"], [["w1"], [""]]):
        with pytest.raises(NgmError, match=r"clauses|empty"):
            index.search_all(clauses)


def test_passages_and_the_rest_make_up_the_corpus(make, monkeypatch):
    monkeypatch.setattr(pruning, "PASSAGE", 7)
    index = make(corpus(1), shard_tokens=200)
    chosen, tokens = choose_passages(index, 400), index.tokens()
    assert 394 <= np.diff(chosen).sum() <= 400
    assert len({tokens[start:stop].tobytes() for start, stop in chosen}) == len(chosen)
    is_chosen = np.isin(np.arange(len(tokens)), np.concatenate([np.arange(*span) for span in chosen]))
    for spans, mask in ((chosen, is_chosen), (all_but(index, chosen), ~is_chosen)):
        runs = np.flatnonzero(np.diff(mask & (tokens != 10), prepend=False)).reshape(-1, 2)
        wanted = [[f"doc {(tokens[:start] == 10).sum() - 1}", tokens[start:stop]] for start, stop in runs]
        assert plain(stretches(index, spans)) == plain(wanted)


def test_a_corpus_too_large_for_a_model_is_pruned_a_shard_at_a_time(make, monkeypatch):
    index = make(np.random.default_rng(0).integers(10, size=(1000, 1000)), shard_tokens=20_000)
    monkeypatch.setattr(layout, "MAX_TOKENS", 500_000)
    monkeypatch.setattr(layout, "SHARD_TOKENS", 20_000)
    with pytest.raises(NgmError, match="--corpus-size"):
        Tables.of(index, Plan({}, 8, 4))
    tracemalloc.start()
    with ExitStack() as temporary:
        part, tables = pruned(index, "60KB", Plan({}, 8, 4), False, temporary)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert part.num_tokens > 1000 and tables.nbytes <= 60_000
    assert peak < 2 * index.num_tokens


def test_more_shards_than_files_may_be_open(make):
    index = make([[1, 2]] + [[3] * size for size in range(1, 60)], shard_tokens=1)
    script = (
        "import resource as r, sys; r.setrlimit(r.RLIMIT_NOFILE, (32, r.getrlimit(r.RLIMIT_NOFILE)[1]))\n"
        "from ngm_onnx import Index; print(Index(sys.argv[1]).count([1, 2]))"
    )
    assert Index(index.path).num_shards == 60
    assert subprocess.check_output([sys.executable, "-c", script, index.path]).strip() == b"1"
