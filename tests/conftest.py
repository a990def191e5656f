import json

import pytest

import tests.zoo


@pytest.fixture(scope="session")
def zoo():
    """Tiny models from the real exporters: `zoo.checkpoint(arch)`, `zoo.model(arch, form)`."""
    return tests.zoo


@pytest.fixture
def figures(monkeypatch):
    """Each matplotlib figure that is saved."""
    from matplotlib.figure import Figure

    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: saved.append(figure) or save(figure, path))
    return saved


@pytest.fixture
def word_tokenizer(tmp_path):
    """Writes a tokenizer.json in which the word `w7` is id 7, and returns its path."""

    def write(vocab_size, **settings):
        path = tmp_path / f"words {vocab_size}" / "tokenizer.json"
        path.parent.mkdir(exist_ok=True)
        vocab = {f"w{id_}": id_ for id_ in range(vocab_size)}
        model = {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"}
        content = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": model,
        }
        path.write_text(json.dumps(content | settings))
        return path

    return write
