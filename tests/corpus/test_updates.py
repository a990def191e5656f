"""Adding, removing, and building again."""

import gzip
import json
import random
import shutil
from pathlib import Path

import pytest

import ngm_onnx
from ngm_onnx import Index, NgmError, add_to_index, build_index, remove_from_index
from ngm_onnx.corpus import layout
from ngm_onnx.pipeline import keys
from tests.corpus.contents import documents_in, files_in

KEYS = layout.KEYS + "0123456789abcdef"


def write(name, text):
    Path(name).write_text(text)
    return name


def test_building_again_tokenizes_only_the_shards_whose_files_changed(build, notes, tokenized):
    before = build()
    (before.path / KEYS).mkdir()
    tokenized.clear()
    assert build(shard_tokens=None).manifest == before.manifest
    assert (tokenized, (before.path / KEYS).exists()) == ([], True)
    for change in (
        lambda: write(notes / "04.txt", "w1 w2"),
        lambda: write(notes / "00-first.txt", "w3 " * 90),
        lambda: (notes / "10.txt").unlink(),
        lambda: write(notes / "99.txt", "w4"),
    ):
        change()
        tokenized.clear()
        index = build()
        assert 1 <= len(tokenized) <= 3
        assert documents_in(index) == documents_in(build("fresh", shard_tokens=10_000))
        assert len(layout.shard_files(index.path)) == index.num_shards
    assert not (before.path / KEYS).exists()
    assert len(documents_in(before)) == 24, "an open index stays as it was"


def test_one_large_file_is_many_shards_and_only_its_changed_ones_are_redone(build, tokenized):
    lines = [json.dumps({"text": f"w{number} " * 9}) for number in range(100)]
    assert build(paths=write("all.jsonl", "\n".join(lines))).num_shards == 10
    lines[55] = json.dumps({"text": "w1"})
    tokenized.clear()
    assert build(paths=write("all.jsonl", "\n".join(lines))).count([55]) == 0
    assert tokenized == [f"all.jsonl:{number}" for number in range(51, 61)]


def test_other_options_or_another_tokenizer_use_no_old_shard(build, notes, word_tokenizer):
    write("a.jsonl", '{"q": "w1", "a": "w2"}')
    assert [build(paths="a.jsonl", fields=[field]).count([1]) for field in "qa"] == [1, 0]
    assert build().num_shards > build(shard_tokens=10_000).num_shards == 1
    index = build_index(notes, word_tokenizer(5), "index", force=True)
    assert (index.count([0]), index.tokenizer_file) == (720, Path("index/tokenizer.json"))
    with pytest.raises(NgmError, match="--force"):
        build_index(notes, "words 100", "index")


def test_any_series_of_changes_leaves_the_right_documents(build, notes):
    rng, wanted = random.Random(0), dict(documents_in(build()))
    for _ in range(40):
        before = Index("index")
        if rng.random() < 0.4:
            del wanted[name := rng.choice(list(wanted))]
            change = remove_from_index("index", name)
        else:
            name, ids = (
                f"notes/{rng.randrange(40):02}.txt",
                rng.choices(range(100), k=rng.choice([0, 3, 120])),
            )
            wanted.pop(name, None)
            wanted[name] = ids
            change = add_to_index("index", write(name, " ".join(f"w{id_}" for id_ in ids)))
        assert documents_in(change.updated) == list(wanted.items())
        assert change.added - change.removed == len(wanted) - before.num_documents
        assert len(set(change.updated.manifest.shards) - set(before.manifest.shards)) <= 2


def test_many_small_additions_leave_few_shards_which_a_build_can_use(build, notes, tokenized):
    build(shard_tokens=10_000)
    for number in range(30, 50):
        index = add_to_index("index", write(notes / f"{number}.txt", "w1")).updated
    assert (index.count([1]), index.num_shards < 8) == (20, True)
    tokenized.clear()
    assert build(shard_tokens=None).manifest == index.manifest
    assert not tokenized


def test_what_a_name_removes(build, notes):
    write("a.jsonl", "\n".join(['{"text": "w1"}'] * 12))
    build(paths=[notes, "a.jsonl", write("notes-2.txt", "w2")])
    for name, count in [
        ("a.jsonl:1", 1),
        ("./notes/03.txt", 1),
        (Path("a.jsonl").absolute(), 11),
        ("notes/", 23),
    ]:
        assert remove_from_index("index", name).removed == count
    before = files_in("index")
    for names, message in [
        (["notes-2.txt", "nope"], "no document.*'nope'"),
        ("", "no document"),
        (".", "no text"),
    ]:
        with pytest.raises(NgmError, match=message):
            remove_from_index("index", names)
    for path, message in [("nope", "no such file"), ("index/index.json", "holds the source")]:
        with pytest.raises(NgmError, match=message):
            add_to_index("index", path)
    with pytest.raises(NgmError, match="not an index"):
        add_to_index(notes, "a.jsonl")
    assert (files_in("index"), len(list(notes.iterdir()))) == (before, 24)


def test_a_removed_document_is_gone_from_the_disk(build, notes):
    write(notes / "00-private.txt", "w91 w92 w93 w94")
    index = build()
    (index.path / KEYS).mkdir()
    write(index.path / KEYS / "0.npz", "keys")
    for left in ("index/shards/.partial-1", ".index.partial-1", ".index.building/index"):  # by killed builds
        shutil.copytree("index/shards", left, ignore=shutil.ignore_patterns(".*"))
    holder = next(shard for shard in index.shards if "notes/00-private.txt" in shard.names())
    shutil.copy(layout.shard_path(index.path, holder.name), layout.shard_path(index.path, "unlisted"))
    traces = [layout.spell([94, 93, 92, 91], 2).tobytes(), b"00-private", b"keys"]
    traces.append(gzip.compress(json.dumps(holder.names()).encode(), 1, mtime=0))

    def traces_left():
        return [any(trace in content for content in files_in(".").values()) for trace in traces]

    assert all(traces_left())
    assert remove_from_index("index", notes / "00-private.txt").updated.num_documents == 24
    assert not any(traces_left())


def test_keys_do_not_come_back_from_a_transform_that_was_under_way(zoo, tmp_path, monkeypatch):
    model, states = zoo.model("llama"), keys._states
    index = ngm_onnx.build_index_from_ids([("a", range(5, 90)), ("b", [7])], model, tmp_path / "index")
    monkeypatch.setattr(keys, "_states", lambda *args: remove_from_index(index.path, "a") and states(*args))
    with pytest.raises(NgmError, match="was changed"):
        ngm_onnx.transform(model, tmp_path / "out", corpus=index.path, neighbours=True)
    assert not list(index.path.glob(layout.KEYS + "*"))


@pytest.mark.parametrize("adding", [True, False])
def test_an_index_of_format_1_can_be_changed(notes, adding):
    folder = Path(shutil.copytree(Path(__file__).parents[1] / "format1/index", "old"))
    (folder / KEYS).mkdir()
    write(folder / "mine.txt", "the user's own")
    before = documents_in(old := Index(folder))
    assert (old.num_shards, old.fingerprint) == (
        1,
        json.loads((folder / "index.json").read_text())["fingerprint"],
    )
    if adding:
        index = add_to_index(folder, write("c.txt", "and the cat")).updated
        assert (documents_in(index)[:2], index.count(" the cat")) == (before, 3)
    else:
        assert documents_in(remove_from_index(folder, "a.txt").updated) == before[1:]
    visible = {path.name for path in folder.glob("[!.]*")}
    assert visible == {"index.json", "tokenizer.json", "shards", "mine.txt"}


def test_conversations_are_added_through_a_chat_template_or_not_at_all(build, word_tokenizer):
    build()
    write("words 100/chat_template.jinja", "w98 {{ messages[0].content }} w99")
    write("chat.jsonl", json.dumps({"messages": [{"role": "user", "content": "w1"}]}))
    with pytest.raises(NgmError, match="give --tokenizer"):
        add_to_index("index", "chat.jsonl")
    with pytest.raises(NgmError, match="another tokenizer"):
        add_to_index("index", "chat.jsonl", tokenizer=word_tokenizer(5))
    assert add_to_index("index", "chat.jsonl", tokenizer="words 100").updated.count([98, 1, 99]) == 1


def test_a_name_means_one_file_from_whichever_folder(zoo, tmp_path, monkeypatch):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text(f"about {name}")
    path, model = tmp_path / "index", zoo.checkpoint("llama")

    def texts():
        index = ngm_onnx.Index(path)
        return [index.decode(ids) for _, ids in index.each_document()]

    monkeypatch.chdir(tmp_path / "one")
    ngm_onnx.build_index("README.md", model, path)
    monkeypatch.chdir(tmp_path / "two")
    for name in ("README.md", "../one/README.md", "README.md"):
        ngm_onnx.add_to_index(path, name)
    assert texts() == ["about one", "about two"]
    ngm_onnx.remove_from_index(path, "README.md")
    assert texts() == ["about one"]

    ngm_onnx.build_index_from_ids([("README.md", [5, 6])], model, path, force=True)  # it has no origin
    with pytest.raises(ngm_onnx.NgmError, match="does not record from which folder"):
        ngm_onnx.add_to_index(path, "README.md")
