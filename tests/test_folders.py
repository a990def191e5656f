"""The one rule for outputs: nothing is replaced unasked, and --force removes only what we wrote."""

from pathlib import Path

import pytest

import ngm_onnx
from ngm_onnx import NgmError
from ngm_onnx.cli import main
from ngm_onnx.folders import MARKER, new_folder

MINE = {"results.csv": "mine", "app/main.py": "mine", "onnx/notes.txt": "mine"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def write(output, files):
    with new_folder(output, "model", force=True) as staged:
        fill(staged, files)


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MARKER)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_our_old_files_go_and_the_users_stay(tmp_path):
    write(out := tmp_path / "out", {"a": "old", "onnx/b": "old", "gone/c": "old"})
    fill(out, MINE)
    (out / "link").symlink_to(tmp_path)
    for _ in range(2):
        write(out, {"a": "new", "onnx/d": "new"})
        assert content(out) == MINE | {"a": "new", "onnx/d": "new"}
    assert (out / "link").is_symlink() and not (out / "gone").exists()


def test_a_marker_with_no_list_gives_up_only_what_is_written_again(tmp_path):
    (out := tmp_path / "out").mkdir()
    fill(out, MINE | {MARKER: "model\n", "a": "old"})
    write(out, {"a": "new"})
    assert content(out) == MINE | {"a": "new"}


@pytest.mark.parametrize("name", ["results.csv", "app", "results.csv/inner"])
def test_a_users_file_in_the_way_is_refused(tmp_path, name):
    write(out := tmp_path / "out", {"a": "old"})
    fill(out, MINE)
    with pytest.raises(NgmError, match="did not write"):
        write(out, {"a": "new", name: "new"})
    assert content(out) == MINE | {"a": "old"}


@pytest.mark.parametrize("moves", range(4))
def test_an_interrupted_replacement_is_undone(tmp_path, monkeypatch, moves):
    write(out := tmp_path / "out", {"a": "old", "b": "old"})
    rename, calls = Path.rename, iter(range(99))

    def interrupted(source, target):
        if next(calls) == moves:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(out, {"a": "new", "c": "new"})
    assert content(out) == {"a": "old", "b": "old"}


@pytest.mark.parametrize("command", ["transform model", "index build text.txt --tokenizer model"])
def test_force_keeps_the_users_files(zoo, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    zoo.copy("llama", "optimum", "model")
    Path("text.txt").write_text("some text")
    assert main([*command.split(), "-o", "out"]) == 0
    fill(Path("out"), MINE)
    assert main([*command.split(), "-o", "out", "--force"]) == 0
    assert [Path("out", name).read_text() for name in MINE] == [*MINE.values()]


@pytest.mark.parametrize(
    "command",
    [
        "tune model --text text.txt --budget 2000 -o old.toml",
        "inspect model --text text.txt --plot old.png",
        "bench model-ngm --lengths 8 --batches 1 --phases decode --seconds 0.01 --loads 1 --plot old.png",
    ],
)
def test_a_file_is_replaced_only_with_force(zoo, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    ngm_onnx.transform(zoo.copy("llama", "optimum", "model").parent)
    Path("text.txt").write_text("The cat sat on the mat, and then it left. " * 9)
    (old := Path(command.split()[-1])).write_text("[ngm]")
    assert main(command.split()) == 1
    assert "use --force" in capsys.readouterr().err
    assert old.read_text() == "[ngm]"
    assert main([*command.split(), "--force"]) == 0
    assert old.read_bytes() != b"[ngm]"
