"""A damaged index gives the right answer or a refusal."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from ngm_onnx import Index, NgmError
from ngm_onnx.corpus import layout, sections, tallies
from tests.corpus.contents import documents_in, files_in

PHRASES = [[first, second] for first in range(6) for second in range(6)]


def distribution(found):
    return found.length, found.tokens.tolist(), found.counts.tolist()


QUERIES = [
    *(lambda index, ids=ids: index.count(ids) for ids in ([0], [1, 2], [3, 3, 1], [5, 0, 9])),
    *(lambda index, ids=ids: distribution(index.next(ids)) for ids in ([], [2], [9, 1, 4], [0, 1, 2, 3, 4])),
    lambda index: index.count_batch(PHRASES).tolist(),
    lambda index: index.search([1, 2, 3], limit=0),
    lambda index: index.documents(),
    lambda index: index.tokens().tolist(),
]


def answers(folder):
    """Each from an index that has checked nothing yet. A refusal is None."""
    for query in QUERIES:
        try:
            yield query(Index(folder))
        except NgmError:
            yield None


def replace(file, content):
    file.unlink()  # an index that is still open may have it mapped
    file.write_bytes(content)


def test_no_damaged_byte_gives_a_wrong_answer(make, monkeypatch):
    monkeypatch.setattr(sections, "_BLOCK_BITS", 4)
    monkeypatch.setattr(tallies, "FREQUENT", 32)
    monkeypatch.setattr(tallies, "_BYTES_A_TOKEN", 2)
    index, rng = make(np.random.default_rng(0).integers(6, size=(8, 50)), shard_tokens=250), random.Random(0)
    right, file = list(answers(index.path)), layout.shard_files(index.path)[0]
    whole, refused = file.read_bytes(), []
    for at in range(0, len(whole), 11):
        replace(file, whole[:at] + bytes([whole[at] ^ rng.choice([1, 2, 4, 128])]) + whole[at + 1 :])
        for answer, wanted in zip(answers(index.path), right, strict=True):
            assert answer in (wanted, None)
            refused.append(answer is None)
    assert 0.1 < np.mean(refused) < 0.6, "a query checks what it needs, and no more"


@pytest.mark.parametrize("version", [1, 2])
def test_check_finds_damage_to_any_file(make, tmp_path, version):
    if version == 1:
        folder = shutil.copytree(Path(__file__).parents[1] / "format1/index", tmp_path / "old")
    else:
        folder = make([[1, 2, 3], [2, 3]], shard_tokens=4).path
    files, right = files_in(folder), list(answers(folder))
    del files[".ngm_onnx"]
    for name, whole in files.items():
        flipped = whole[:1] + bytes([whole[1] ^ 1]) + whole[2:]
        others = [content for content in files.values() if content != whole]
        for content in (b"", b"{}", whole[:-1], whole[8:], whole + b"x", bytes(len(whole)), flipped, *others):
            replace(folder / name, content)
            assert all(
                answer in (wanted, None) for answer, wanted in zip(answers(folder), right, strict=True)
            )
            with pytest.raises(NgmError):
                Index(folder).check()
        (folder / name).unlink()
        with pytest.raises(NgmError, match=Path(name).name):
            Index(folder).check()
        (folder / name).write_bytes(whole)
    Index(folder).check()


def test_a_changed_manifest_is_refused(make):
    manifest = make([[1, 2, 3]]).path / layout.MANIFEST
    manifest.write_text(manifest.read_text().replace('"num_tokens": 3', '"num_tokens": 4'))
    with pytest.raises(NgmError, match="checksum"):
        Index(manifest.parent)


def test_opening_reads_no_shard_and_building_again_mends_only_what_is_damaged(build, tokenized):
    wanted = documents_in(index := build())
    file = layout.shard_path(index.path, index.manifest.shards[0])
    replace(file, b"\xff" + file.read_bytes()[1:])
    assert Index("index").num_tokens == 720
    with pytest.raises(NgmError, match="build the index again"):
        Index("index").count([10])
    tokenized.clear()
    assert documents_in(build()) == wanted
    assert tokenized == [name for name, _ in wanted[:3]]
