import json
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from ngm_onnx import Index, NgmError, build_index
from ngm_onnx.cli import main
from ngm_onnx.corpus import layout, matches, sorting, tallies
from ngm_onnx.corpus.vocabulary import vocab_size_of


def ends(documents, phrase):
    """By brute force: each occurrence's document, and the place just after it."""
    return [
        (number, end)
        for number, ids in enumerate(documents)
        for end in range(len(phrase), len(ids) + 1)
        if ids[end - len(phrase) : end] == phrase
    ]


def followers(documents, context):
    return Counter(
        documents[number][end] for number, end in ends(documents, context) if documents[number][end:]
    )


def longest(documents, context):
    return next(context[cut:] for cut in range(len(context) + 1) if followers(documents, context[cut:]))


def as_counter(found):
    assert found.total == found.counts.sum()
    assert (np.diff(found.counts) <= 0).all()
    return Counter(dict(zip(found.tokens.tolist(), found.counts.tolist(), strict=True)))


@pytest.mark.parametrize("vocab_size", [3, 258, 65_534, 65_535, 70_000])
@pytest.mark.parametrize("seed", range(3))
def test_every_query_agrees_with_brute_force(make, monkeypatch, vocab_size, seed):
    rng = random.Random(seed)
    if seed:  # what only large shards have
        monkeypatch.setattr(tallies, "FREQUENT", 4)
        monkeypatch.setattr(tallies, "_BYTES_A_TOKEN", 2 * seed)
        monkeypatch.setattr(matches, "_ROWS_AT_ONCE", 9)
    if seed == 2:
        monkeypatch.setattr(layout, "place_width", lambda _: 4)
    # Ids that share bytes would show a match that starts inside a token.
    alphabet = [id_ for id_ in (0, vocab_size - 1, 1, 256, 65_536) if id_ < vocab_size][: 5 - seed]
    documents = [rng.choices(alphabet, k=rng.choice([0, 1, 2, 5, 30])) for _ in range(12)]
    documents += [rng.choices(alphabet, k=140), [0] * 20, []]
    documents += [ids[: rng.randint(0, len(ids))] for ids in rng.sample(documents, 5)]
    rng.shuffle(documents)
    index = make(documents, vocab_size, shard_tokens=[None, 150, 20][seed])
    assert (index.num_shards > 1) == (seed > 0)

    joined = [id_ for ids in documents for id_ in ids]
    unseen = [2, -1, vocab_size, vocab_size + 1, 2**24, 2**32]
    phrases = [[], *documents]
    for _ in range(120):
        phrase = joined[rng.randrange(len(joined)) :][: rng.choice([1, 2, 3, 5, 8, 20])]
        if rng.random() < 0.3:
            phrase[rng.randrange(len(phrase))] = rng.choice(unseen)
        phrases.append(phrase)

    counts = [len(ends(documents, phrase)) if phrase else len(joined) for phrase in phrases]
    assert [index.count(phrase) for phrase in phrases] == counts
    assert index.count_batch(phrases).tolist() == counts
    for phrase, found in zip(phrases, index.next_batch(phrases), strict=True):
        match = longest(documents, phrase)
        assert (found.length, as_counter(found)) == (len(match), followers(documents, match))
        for n in (1, 2, 4):
            context = phrase[max(0, len(phrase) - n + 1) :]
            assert as_counter(index.next(np.array(phrase, int), n)) == followers(documents, context)

        sample, match = index.sample(phrase, 6, 1000), longest(documents, phrase[-6:])
        seen = followers(documents, match) if match else Counter()
        assert (sample.length, sample.total) == (len(match), seen.total())
        assert Counter(sample.followers.tolist()) == seen
        if phrase:
            expected = {}
            for number, end in ends(documents, phrase):
                expected.setdefault(number, []).append(end - len(phrase))
            hits = index.search(phrase, limit=99).hits
            assert [hit[:4] for hit in hits] == [
                (n, f"doc {n}", len(at), at[0]) for n, at in expected.items()
            ]

    tokens = [vocab_size] + [id_ for ids in documents for id_ in [*ids, vocab_size]]
    assert index.tokens().tolist() == tokens
    assert index.order().tolist() == sorted(range(1, len(tokens)), key=lambda p: tokens[:p][::-1])


@pytest.mark.parametrize("alphabet", [1, 2, 50, 2**24 - 1])
def test_the_sort_agrees_with_pythons(monkeypatch, alphabet):
    monkeypatch.setattr(sorting, "_CHUNK", 16)
    rng = np.random.default_rng(alphabet)
    for size in (1, 2, 15, 16, 17, 200):
        text = np.tile(rng.integers(alphabet, size=size), rng.integers(1, 4))
        assert sorting.sort_suffixes(text).tolist() == sorted(
            range(len(text)), key=lambda at: text[at:].tolist()
        )


def test_a_frequent_match_is_exact_and_its_sample_is_close(make):
    ids = np.random.default_rng(0).choice([1, 2, 3], 9000, p=[0.7, 0.2, 0.1]).tolist()
    index = make([ids])
    for _ in range(2):  # the second answer comes from the cache
        assert as_counter(index.next([9, 1])) == followers([ids], [1])
    sample = index.sample([9, 1], 16, 200)
    assert (sample.length, len(sample.followers)) == (1, 200)
    exact = followers([ids], [1])
    assert sample.total == exact.total()
    assert np.mean(sample.followers == 1) == pytest.approx(exact[1] / exact.total(), abs=1 / 200)


def test_samples_follow_the_counts(make):
    index = make([[1, 2]] * 3 + [[1, 3]])
    drawn = Counter(tuple(index.generate([1], n=2, seed=seed)) for seed in range(400))
    assert set(drawn) == {(2,), (3,)}
    assert drawn[2,] == pytest.approx(300, abs=30)
    assert len(index.generate([1], 9)) == 9


@pytest.mark.parametrize("vocab_size", [10, 70_000])
def test_size_is_at_most_seven_bytes_a_token(make, monkeypatch, vocab_size):
    monkeypatch.setattr(tallies, "FREQUENT", 64)  # so that tallies take all the room that they may
    index = make(np.random.default_rng(0).zipf(1.2, (100, 1000)) % vocab_size, vocab_size)
    assert index.num_bytes - (index.path / layout.TOKENIZER).stat().st_size <= 7 * index.num_tokens


def test_refusals_leave_nothing_behind(make, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "MAX_TOKENS", 20)
    for documents, shard_tokens, message in [
        ([[], []], 9, "no text"),
        ([[10]], 9, "outside"),
        ([[-1]], 9, "outside"),
        ([[1] * 19], 9, "at most 20 tokens"),
        ([[1]], 21, "from 1 to 20"),
    ]:
        with pytest.raises(NgmError, match=message):
            make(documents, shard_tokens=shard_tokens)
    assert [path.name for path in tmp_path.iterdir()] == ["words 10"]


def test_the_number_of_ids(word_tokenizer):
    assert vocab_size_of(word_tokenizer(5, added_tokens=[{"id": 8, "content": "<end>"}])) == 9
    file = word_tokenizer(5, model={"vocab": [["a", -1.0], ["b", -2.0]]})
    file.write_text(file.read_text(), "utf-8-sig")
    assert vocab_size_of(file) == 2
    with pytest.raises(NgmError, match="no tokenizer's vocabulary"):
        vocab_size_of(word_tokenizer(5, model={}))


def test_an_index_never_replaces_its_sources(make):
    index = make([[1]])
    with pytest.raises(NgmError, match="holds the source"):
        build_index(index.path / layout.MANIFEST, index.path, index.path, force=True)


def test_another_format_version_is_named(make):
    header = make([[1]]).path / layout.MANIFEST
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 99}))
    with pytest.raises(NgmError, match="format 99"):
        Index(header.parent)


def test_queries_by_id_need_only_numpy(make):
    script = (
        "import sys; sys.modules.update(tokenizers=None, filelock=None, msgspec=None, huggingface_hub=None)\n"
        "from ngm_onnx import Index; print(Index(sys.argv[1]).next([1]).tokens)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, make([[1, 2]]).path]).strip() == b"[2]"


def test_the_verbs(tmp_path, word_tokenizer, capsys):
    def run(action, *args):
        assert main(["index", action, *map(str, args)]) == 0
        text = capsys.readouterr().out
        assert main(["index", action, *map(str, args), "--json"]) == 0
        return text, json.loads(capsys.readouterr().out)

    texts, index = tmp_path / "my téxts", tmp_path / "index"
    texts.mkdir()
    (texts / "a.jsonl").write_text('{"q": "w1 w2", "a": "w3"}\n{"q": "w4 w1", "a": "w2 w5"}\n')
    (texts / "b.txt").write_text("w1 w2 w3 w6")
    (texts / "c.png").write_bytes(b"\x89PNG\0")
    tokenizer = word_tokenizer(10).parent

    text, built = run("build", texts, "--tokenizer", tokenizer, "-o", index, "--field", "q,a", "--force")
    assert (built["num_documents"], built["num_tokens"], len(built["skipped"])) == (3, 11, 1)
    assert built["by_suffix"] == [
        {"suffix": ".jsonl", "files": 1, "num_tokens": 7},
        {"suffix": ".txt", "files": 1, "num_tokens": 4},
    ]
    assert built["largest"][0] == {"name": str(texts / "a.jsonl"), "num_tokens": 7}
    assert built["skipped_by_reason"] == {"not text": built["skipped"]}
    assert all(words in text for words in ("11 tokens", ".jsonl  1 file  7 tokens", "not text  1"))

    text, listed = run("list", index)
    names = [f"{texts / 'a.jsonl'}:1", f"{texts / 'a.jsonl'}:2", str(texts / "b.txt")]
    assert Index(index).documents() == list(zip(range(3), names, [3, 4, 4], strict=True))
    assert listed["documents"][2] == {"document": 2, "name": names[2], "num_tokens": 4}
    assert text.splitlines()[0] == f"3 tokens  {names[0]}"
    assert run("count", index, "w1 w2") == ("3\n", {"count": 3, "token_ids": [1, 2]})

    text, found = run("next", index, "w9 w1 w2", "--top", 1, "--continuation", " w3 w6")
    assert (found["matched_length"], found["count"], found["distinct"]) == (2, 3, 2)
    assert found["next"] == [{"token_id": 3, "token": " w3", "count": 2, "probability": 2 / 3}]
    assert found["probability"] == 2 / 3
    assert "0.6667" in text
    assert run("next", index, "w9 w1 w2", "--n", 4)[1]["next"] == []

    text, found = run("search", index, "w2 w3", "--limit", 1)
    assert (found["count"], found["documents"]) == (2, 2)
    assert [(hit["name"], hit["snippet"]) for hit in found["hits"]] == [
        (f"{texts / 'a.jsonl'}:1", "w1 w2 w3")
    ]
    assert "a.jsonl:1" in text

    def documents(*words):
        return [hit["document"] for hit in run("search", index, *words)[1]["hits"]]

    assert documents("w3", "--and", "w6") == [2]
    assert documents("w5", "--or", "w6") == [1, 2]
    assert documents("w3", "--and", "w5", "--or", "w6") == [2]
    assert documents("w3", "--or", "w5", "--and", "w4") == [1]

    text, sample = run("generate", index, "w4", "--max-new-tokens", 3)
    assert (text, sample["token_ids"]) == ("w4 w1 w2 w5\n", [1, 2, 5])

    (texts / "b.txt").write_text("w7 w7")
    text, added = run("add", index, texts / "b.txt", texts / "a.jsonl", "--field", "q")
    assert (added["added"], added["removed"], added["num_tokens"]) == (3, 3, 6)
    assert "added 3 documents in place of 3" in text
    assert main(["index", "remove", str(index), names[1], str(texts / "b.txt")]) == 0
    assert "removed 2 documents" in capsys.readouterr().out
    assert Index(index).documents() == [(0, names[0], 2)]

    assert main(["index", "count", str(texts), "w1"]) == 1
    assert "is not an index" in capsys.readouterr().err
