"""Synthetic speech for the benchmarks, laid out once in a work folder: python benchmarks/voices.py DATA WORK

Piper's voices speak sentences that no corpus here holds. One voice is kept out of all fitting.
It needs `pip install piper-tts`.
"""

import csv
import json
import random
import re
import sys
import wave
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime as ort
import soundfile
from domains import write
from huggingface_hub import hf_hub_download
from piper import PiperVoice
from tokenizers import Tokenizer

FITTED_VOICES = ("en_US-ljspeech-medium", "en_US-john-medium")
NEW_VOICE = "en_GB-cori-high"
TERMS = 1000


@dataclass(frozen=True)
class Speech:
    """Spoken sentences, and what a user of that domain would have at hand."""

    manifest: Path
    corpus: Path | None = None
    terms: Path | None = None


def prepare(data: Path, work: Path) -> dict[str, Speech]:
    def notes(name: str) -> list[str]:
        with (data / name).open(encoding="utf-8-sig", newline="") as file:
            return [row["section_text"] for row in csv.DictReader(file)]

    def records(name: str) -> list[dict]:
        return [json.loads(line) for line in (data / name).read_text(encoding="utf-8").splitlines()]

    def passages(category: str) -> list[str]:
        return [row["turns"][0] for row in records("spec-bench.jsonl") if row["category"] == category]

    train, calls = notes("mts-train.csv"), [row["text"] for row in records("earnings21.jsonl")]
    most_notes = [note for at, note in enumerate(train) if at % 6]
    most_calls = [call for at, call in enumerate(calls) if at % 7 not in (2, 5)]
    plans = {  # the texts to speak, how many sentences of them, and the corpus
        "clinical-fit": (notes("mts-valid.csv") + train[::6], 650, most_notes),
        "earnings-fit": (calls[2::7], 350, most_calls),
        "general-fit": (passages("rag"), 200, []),
        "clinical": (notes("mts-test.csv"), 400, train),
        "earnings": (calls[5::7], 200, most_calls),
        "news": (passages("summarization"), 200, []),
    }
    sets = {}
    for name, (texts, count, corpus) in plans.items():
        (folder := work / name).mkdir(parents=True, exist_ok=True)
        voices = FITTED_VOICES if name.endswith("-fit") else (*FITTED_VOICES, NEW_VOICE)
        manifest = _speak(_sentences(texts, count, " ".join(corpus)), voices, folder)
        at_hand = (write(folder / "corpus.jsonl", corpus), _terms(corpus, folder)) if corpus else ()
        sets[name] = Speech(manifest, *at_hand)
    return sets | {"silence": Speech(_silence(work / "silence"))}


def _sentences(texts: list[str], count: int, corpus: str) -> list[str]:
    found = (" ".join(part.split()) for text in texts for part in re.split(r"(?<=\w\w\w[.?!])\s+", text))
    speakable = [text for text in dict.fromkeys(found) if re.fullmatch(r"[A-Z][\w ,'\-]+[.?!]", text)]
    new = [text for text in speakable if 5 <= len(text.split()) <= 30 and text not in corpus]
    return random.Random(0).sample(new, min(count, len(new)))


def _speak(sentences: list[str], voices: tuple[str, ...], folder: Path) -> Path:
    rows = []
    for at, text in enumerate(sentences):
        rows.append(row := {"audio": f"{at}.wav", "text": text, "voice": voices[at % len(voices)]})
        if not (folder / row["audio"]).exists():
            with wave.open(str(folder / row["audio"]), "wb") as file:
                _voice(row["voice"]).synthesize_wav(text, file)
    return _manifest(folder, rows)


@cache
def _voice(name: str) -> PiperVoice:
    ort.set_seed(0)
    path = "/".join([name[:2], *name.split("-"), f"{name}.onnx"])
    return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", path + end) for end in ("", ".json")))


def _terms(corpus: list[str], folder: Path) -> Path:
    """The corpus's commonest words that Whisper has no single token for."""
    tokenizer = Tokenizer.from_file(hf_hub_download("openai/whisper-tiny", "tokenizer.json"))

    def is_one_token(word: str) -> bool:
        return len(tokenizer.encode(f" {word}", add_special_tokens=False)) == 1

    words = Counter(re.findall(r"\b[a-z]{4,}\b(?!')", " ".join(corpus).lower()))
    rare = [word for word, _ in words.most_common() if not (is_one_token(word) or is_one_token(word.title()))]
    (folder / "terms.txt").write_text("\n".join(rare[:TERMS]) + "\n", encoding="utf-8")
    return folder / "terms.txt"


def _silence(folder: Path) -> Path:
    """From none at all to a loud hiss or rumble."""
    folder.mkdir(exist_ok=True)
    rng, rows = np.random.default_rng(0), []
    for at, level in enumerate([0, *np.geomspace(1e-4, 0.1, 29)]):
        noise = np.convolve(rng.normal(size=16_000 * rng.integers(2, 12)), np.ones(1 + 20 * (at % 3)))
        soundfile.write(folder / f"{at}.wav", level * noise / noise.std(), 16_000)
        rows.append({"audio": f"{at}.wav", "text": ""})
    return _manifest(folder, rows)


def _manifest(folder: Path, rows: list[dict]) -> Path:
    (folder / "manifest.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return folder / "manifest.jsonl"


if __name__ == "__main__":
    prepare(*map(Path, sys.argv[1:]))
