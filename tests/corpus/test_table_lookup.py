"""The drafter's reading of a model's tables agrees with the index that they were made from."""

import numpy as np
import pytest

import ngm_onnx
from ngm_onnx.corpus.table_lookup import NO_MATCH, TableLookup
from ngm_onnx.corpus.tables import MAX_LENGTH, Plan, Tables


@pytest.mark.parametrize(("tokens", "size", "block"), [(2, 3, 32), (3, 400, 4), (6, 2000, 8), (40, 3000, 32)])
def test_the_longest_match_and_its_followers(zoo, tmp_path, tokens, size, block):
    rng = np.random.default_rng(size)
    documents = [rng.integers(tokens, size=length).tolist() for length in (size, 1, size // 2)]
    documents += [documents[0][:40]] * 2 * block  # frequent at every length
    named = [(str(number), ids) for number, ids in enumerate(documents)]
    index = ngm_onnx.build_index_from_ids(named, zoo.model("llama"), tmp_path / "index")
    tables = Tables.of(index, Plan({}, block, followers=tokens))
    lookup = TableLookup(*(getattr(tables, name) for name in TableLookup._fields))
    contexts = [documents[0][:end] for end in range(1, min(size, 200) + 1)]
    contexts += [rng.integers(tokens + 1, size=rng.integers(1, 20)).tolist() for _ in range(400)]
    for ids in contexts:
        found, wanted = lookup.longest(ids), index.next(ids[-MAX_LENGTH:])
        if not wanted.length:
            assert found == NO_MATCH
            continue
        assert (found.length, found.total) == (wanted.length, wanted.total)
        assert found.shares == pytest.approx(
            dict(zip(wanted.tokens, wanted.counts / wanted.total, strict=True))
        )
