"""Encoder-decoders in their hosts, unchanged. Each host's logits are held against the references."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ngm_onnx
from ngm_onnx.decoder.files import ModelFiles
from ngm_onnx.measure import corpus_reference, reference
from ngm_onnx.runtime.encoder import STATES, Encoder
from tests import zoo
from tests.hosts import apps
from tests.parity import NGM, assert_parity, log_softmax, pytorch
from tests.speech import transformed
from tests.zoo.architectures import VOCABULARY
from tests.zoo.cache import node_modules
from tests.zoo.seq2seq import GERMAN, PRE_NORM, PREVIOUS, TIMESTAMP, TRANSCRIPT, TRANSLATE

RNG = np.random.default_rng(0)
SOUNDS = RNG.normal(0, 0.5, (2, 80, 3000)).astype("f")
TEXTS = {"input_ids": [[5, 90, 300, 7, 2], [400, 9, 2, 0, 0]], "attention_mask": [[1] * 5, [1, 1, 1, 0, 0]]}
SOURCES = {
    "whisper": ("SpeechSeq2Seq", {"input_features": SOUNDS}),
    "trocr": ("Vision2Seq", {"pixel_values": RNG.normal(0, 1, (2, 3, 32, 32)).astype("f")}),
    **dict.fromkeys(("t5", "bart", "marian"), ("Seq2SeqLM", TEXTS)),
}


@pytest.fixture(scope="module")
def with_memory(tmp_path_factory):
    made = {}

    def make(arch, form="optimum"):
        if (arch, form) not in made:
            source, folder = zoo.model(arch, form).parent, tmp_path_factory.mktemp(arch)
            # A random model soon says something that this corpus knows.
            tokens = np.random.default_rng(0).integers(3, VOCABULARY, 20_000)
            corpus = ngm_onnx.build_index_from_ids([("text", tokens)], source, folder / "index").path
            settings = NGM if arch.partition("-")[0] in PRE_NORM else {}
            made[arch, form] = transformed(source, folder, corpus=corpus, **settings)
        return made[arch, form]

    return make


def wanted(arch, done, context, states):
    """The log-probabilities after a context, with the memories and without."""
    base, with_ngm = (
        reference.run(pytorch(arch), context, encoded=states, **s).logits for s in ({}, done.memory.ngm or {})
    )
    return corpus_reference.mix(done.model, np.array(context), with_ngm.numpy())[-1], log_softmax(
        base[-1].numpy()
    )


def check(arch, done, seen):
    references = np.stack([wanted(arch, done, context, states) for context, _, states in seen], axis=1)
    assert_parity(log_softmax(np.array([logits for _, logits, _ in seen])), references, 2e-3)


@pytest.mark.parametrize("arch", SOURCES)
@pytest.mark.parametrize(
    ("merged", "binding", "beams"), [(True, False, 1), (False, True, 1), (True, True, 2)]
)
def test_optimum(app, with_memory, arch, merged, binding, beams):
    done, load = with_memory(arch), {"use_merged": merged, "use_io_binding": binding}
    seen = app(
        apps.optimum_seq2seq, done.folder, *SOURCES[arch], load=load, num_beams=beams, max_new_tokens=4
    )
    assert len(seen) == 4 * 2 * beams
    check(arch, done, seen)


def test_optimum_with_a_task_timestamps_and_long_audio(app, with_memory):
    done, sound = with_memory("whisper"), {"input_features": np.concatenate(SOUNDS, axis=1)[None, :, :4500]}
    options = {
        "language": "de",
        "task": "translate",
        "return_timestamps": True,
        "condition_on_prev_tokens": True,
    }
    seen = app(apps.optimum_seq2seq, done.folder, "SpeechSeq2Seq", sound, max_new_tokens=5, **options)
    last = seen[-1][0]
    assert last[0] == PREVIOUS and {GERMAN, TRANSLATE} <= {*last} and max(last) >= TIMESTAMP
    check("whisper", done, seen[:5] + seen[-5:])


@pytest.mark.parametrize(
    ("arch", "options"),
    [*((arch, {}) for arch in SOURCES), ("whisper", {"language": "de", "return_timestamps": True})],
)
def test_transformers_js(with_memory, tmp_path, arch, options):
    (tmp_path / "node_modules").symlink_to(node_modules())
    script = shutil.copy(Path(__file__).with_name("seq2seq.mjs"), tmp_path)
    done, (kind, inputs) = with_memory(arch), SOURCES[arch]
    arrays = {name: np.array(rows)[:1] for name, rows in inputs.items()}
    tensors = {name: [a.dtype.name, a.ravel().tolist(), a.shape] for name, a in arrays.items()}
    request = {
        "folder": str(done.folder),
        "kind": kind,
        "inputs": tensors,
        "options": options | {"max_new_tokens": 5},
    }
    run = subprocess.run(
        ["node", script], input=json.dumps(request), stdout=subprocess.PIPE, text=True, check=True
    )
    states = Encoder(ModelFiles.find(done.folder))(next(iter(arrays.values())))[STATES]
    seen = json.loads(run.stdout.splitlines()[-1])[:5]
    assert len(seen) == 5
    check(arch, done, [(context, logits, states) for context, logits in seen])


@pytest.mark.parametrize("beams", [1, 2])
def test_genai(app, with_memory, beams):
    """GenAI does not tell a beam's parent, so each beam must fit one of the contexts that it may have."""
    done, contexts = with_memory("whisper-even", "genai-fp32"), [[TRANSCRIPT]] * beams
    states = Encoder(ModelFiles.find(done.folder))(SOUNDS[:1])[STATES]
    for logits, tokens in app(apps.genai_whisper, done.folder, SOUNDS[:1], TRANSCRIPT, num_beams=beams):
        parents = []
        for row, possible in zip(log_softmax(logits), contexts, strict=True):
            references = [wanted("whisper-even", done, context, states) for context in possible]
            nearest = np.argmin([np.abs(ours - row).max() for ours, _ in references])
            assert_parity(row, references[nearest], 2e-3)
            parents.append(possible[nearest])
        contexts = [[[*parent, token] for parent in parents] for token in tokens]
