"""What a speech model's encoder makes of each clip, and the base's transcripts, kept in the work folder.

No memory changes the encoder, and it is most of the time. Its output is kept in fp16, for both sides alike.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm
from voices import Speech

import ngm_onnx
from ngm_onnx.generation.reading import Task
from ngm_onnx.measure.clips import read_manifest
from ngm_onnx.runtime.encoder import STATES


class Hearing:
    def __init__(self, model: Path) -> None:
        self.model, self.base = model, ngm_onnx.Generator(model)

    def tasks(self, speech: Speech) -> Iterator[Task]:
        for clip in read_manifest(speech.manifest):
            if not (saved := clip.audio.with_suffix(f".{self.model.name}.npy")).exists():
                (encoded,) = self.base.reader.listen(clip.audio)
                np.save(saved, encoded[STATES].astype(np.float16))
            yield self.base.reader.transcription({STATES: np.load(saved)}, "en")

    def transcripts(self, speech: Speech, generator: ngm_onnx.Generator) -> list[str]:
        return [
            generator.generate(task).text for task in tqdm(self.tasks(speech), leave=False, mininterval=30)
        ]

    def base_transcripts(self, speech: Speech) -> list[str]:
        if not (saved := speech.manifest.with_name(f"{self.model.name}.json")).exists():
            saved.write_text(json.dumps(self.transcripts(speech, self.base)))
        return json.loads(saved.read_text())
