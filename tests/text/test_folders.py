"""What a folder yields, and what it keeps back."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from ngm_onnx import NgmError, read_documents
from ngm_onnx.text.skips import by_reason

FILLER = "q7Lm2Xw9Rt4Zk6Vb3Nc8Hs5Jd1Fg0Py" * 4
BODY = "\n".join([FILLER[:64]] * 2)
SECRETS = [
    *(f"-----BEGIN {kind}PRIVATE" + f" KEY-----\n{BODY}" for kind in ("", "RSA ", "OPENSSH ", "ENCRYPTED ")),
    "-----BEGIN PGP PRIVATE" + f" KEY BLOCK-----\nVersion: 2\n\n{BODY}",
    "AK" + "IA" + "Q7LM2XW4RT4ZK6VB",
    "gh" + "p_" + FILLER[:36],
    "github" + "_pat_" + FILLER[:82],
    "gl" + "pat-" + FILLER[:20],
    "xo" + "xb-1234567-" + FILLER[:30],
    "sk" + "-proj-" + FILLER[:60],
    "sk" + "_live_" + FILLER[:24],
    "AI" + "za" + FILLER[:35],
    "h" + "f_" + FILLER[:34],
    ".".join(["ey" + "J" + FILLER[:20]] * 2 + [FILLER[:43]]),
]


def taken(folder, *roots, **options):
    """The documents' names below `folder`, and what was skipped."""
    skipped = []
    documents = read_documents([folder / root for root in roots or [""]], skipped=skipped, **options)
    return [Path(name).relative_to(folder).as_posix() for name, _ in documents], by_reason(skipped)


def test_a_folder_is_sorted_and_says_what_it_skips(write, caplog):
    folder = write({"c.jsonl": '{"text": "3"}', "b.txt": "2", "a/z.py": "1"})
    write({".git/HEAD": "x", "env/pyvenv.cfg": "x", "logo.png": b"\0", "old.txt": b"\xe9"})
    (folder / "a" / "loop").symlink_to(folder)
    (folder / "self").symlink_to(folder / "self")
    names, skipped = taken(folder)
    assert names == ["a/z.py", "b.txt", "c.jsonl:1"]
    expected = {"hidden": [".git"], "generated": ["env"], "link": ["loop", "self"]}
    expected |= {"not text": ["logo.png"], "not UTF-8": ["old.txt"]}
    assert skipped.keys() == expected.keys()
    for reason, files in expected.items():
        for file, sentence in zip(files, skipped[reason], strict=True):
            assert f"{os.sep}{file}" in sentence
            assert sentence in caplog.text


def test_dotfiles_never_crowd_out_a_dropped_document(write, caplog):
    taken(write({f".{number}": "x" for number in range(30)} | {"report.txt": b"\xe9"}))
    assert all(words in caplog.text for words in ("hidden: 30", "and 20 more", "report.txt"))


@pytest.mark.skipif(not shutil.which("git"), reason="compares with git")
@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("\ufeff*.x\r\n!/f.x\r\n", ""),
        ("*.x", "!f.x"),
        ("*.x", "!b\n!b/"),
        ("a/", "!f.x"),
        ("b/\n!/*", ""),
        ("*\n!*/\n!*.x", "/b"),
        ("a/**/", ""),
        ("a/*\n!a/b", "g"),
        ("# f.x\n[\ng\\\n\n/g ", "b/*.x"),
    ],
)
def test_gitignore_is_obeyed_as_git_does_with_or_without_a_repository(write, outer, inner):
    folder = write({place + name: "1" for place in ("", "a/", "b/", "a/b/") for name in ("f.x", "g")})
    write({".gitignore": outer, "a/.gitignore": inner})
    names, _ = taken(folder)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    kept = subprocess.check_output(listing, cwd=folder, text=True).split()
    assert sorted(names) == sorted(name for name in kept if ".git" not in name) == sorted(taken(folder)[0])


def test_a_subfolder_inherits_the_rules_up_to_its_repository(write):
    files = {f"repo/docs/data/{name}": "1" for name in ("a.txt", "b.log", "c.tmp", "d.md", "e.rst")}
    folder = write(files | {".gitignore": "*.txt", "repo/.gitignore": "*.log\ndata/"})
    write({"repo/docs/.gitignore": "/data/c.tmp", "repo/.git/info/exclude": "*.md"})
    assert taken(folder, "repo/docs")[0] == []
    assert taken(folder, "repo/docs/data")[0] == ["repo/docs/data/a.txt", "repo/docs/data/e.rst"]


def test_no_link_leads_out_or_round_a_rule(write):
    folder = write(
        {"out/a.txt": "1", "in/.gitignore": "b.txt", "in/b.txt": "1", "in/.c": "1", "in/d.txt": "1"}
    )
    for number, target in enumerate(["../out/a.txt", "../out", "b.txt", ".c", "d.txt"]):
        (folder / "in" / f"link{number}").symlink_to(target)
    names, skipped = taken(folder, "in")
    assert (names, len(skipped["link"])) == (["in/d.txt"], 5)
    assert taken(folder, "in/link0")[0] == ["in/link0"]


def test_credentials_are_known_by_name_and_source_is_not(write):
    source = ["secrets.py", "tokenizer.py", "keys.md", "token.rs", "env.py", "vite.env.d.ts", "tokens.txt"]
    source += ["the-secret-garden.txt", "credentials.go", "secrets/client.py", "monkey.txt"]
    credentials = ["id_rsa", "id_ed25519.bak", "secrets.pem", "Server.KEY", "prod.env", "prod.env.local"]
    credentials += ["aws-credentials.csv", "secrets.yaml", "client_secret_12.json", "db_password.txt"]
    credentials += ["api_keys.toml", "token", "main.tfvars", "secrets/db", "secrets.prod.yaml"]
    folder = write(dict.fromkeys(source + credentials, "1"))
    names, skipped = taken(folder)
    assert (sorted(names), len(skipped["credentials"])) == (sorted(source), len(credentials))
    assert taken(folder, "id_rsa")[0] == ["id_rsa"]


@pytest.mark.parametrize("secret", SECRETS, ids=range(len(SECRETS)))
def test_a_document_with_a_secret_is_dropped_and_the_secret_is_never_shown(write, caplog, secret):
    cell = {"cell_type": "code", "source": f"key = '''{secret}'''", "metadata": {}, "outputs": []}
    folder = write(
        {
            "a.md": f"Log in with\n{secret}.",
            "b.jsonl": "\n".join(json.dumps({"text": text}) for text in ("one", secret, "three")),
            "c.csv": f'text\n"{secret}"\ntwo',
            "d.ipynb": json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [cell]}),
            "e.py": "KEY = " + json.dumps("\n" + secret),
            "headless.csv": f'me,"{secret}"',
        }
    )
    names, skipped = taken(folder)
    assert [name.partition(".csv")[0] for name in names] == ["b.jsonl:1", "b.jsonl:3", "c"]
    assert len(skipped["credentials"]) == 5
    assert secret[-16:] not in caplog.text + str(skipped)
    assert taken(folder, "a.md")[0] == ["a.md"]


def test_talk_of_secrets_is_no_secret(write):
    talk = ['if line == "-----BEGIN RSA PRIVATE' + ' KEY-----":', "AK" + "IAIOSFODNN7EXAMPLE"]
    talk += ["gh" + "p_" + "x" * 36, "task-" + FILLER[:40], "hf_hub_download"]
    assert len(taken(write({f"{number}.md": text for number, text in enumerate(talk)}))[0]) == len(talk)


def test_a_file_counts_once_and_naming_it_wins(write):
    folder = write({"in/a.txt": "1", "in/sub/b.txt": "1", "in/c.txt": SECRETS[0], "in/id_rsa": "1"})
    (folder / "link").symlink_to("in/a.txt")
    (folder / "in/same.txt").hardlink_to(folder / "in/sub/b.txt")
    roots = ["in", "in/a.txt", "in/sub/../a.txt", "link", "in/sub", "in", "in/c.txt", "in/id_rsa"]
    assert taken(folder, *roots) == (["in/same.txt", "in/a.txt", "in/c.txt", "in/id_rsa"], {})


def test_a_stray_file_of_records_is_skipped_whole_and_refused_if_named(write):
    strays = {"log.jsonl": '{"text": "a"}\n{"loss": 1}', "sales.csv": "year,sum\n2020,3"}
    strays |= {"package.json": '{\n"name": "a",\n"main": "b"\n}', "cut.jsonl": '{"text": "a"}\n{"te'}
    folder = write(strays | {"a.txt": "1"})
    names, skipped = taken(folder)
    assert (names, len(skipped["no text field"]), len(skipped["unreadable"])) == (["a.txt"], 3, 1)
    for name in strays:
        with pytest.raises(NgmError, match=name):
            taken(folder, name)


def test_a_field_that_nothing_has_is_refused(write):
    folder = write({"a.txt": "1", "b.csv": "body\nx"})
    assert taken(folder, fields=["body"])[0] == ["a.txt", "b.csv:2"]
    with pytest.raises(NgmError, match="--field is for"):
        taken(folder, "a.txt", fields=["body"])
    with pytest.raises(NgmError, match="no record with --field bdy"):
        taken(folder, fields=["bdy"])
