"""onnxruntime-genai, unchanged."""

import json

import numpy as np
import onnx_ir as ir
import pytest

from tests.hosts import apps
from tests.parity import FP16, FP32, IDS, assert_parity, expected, transformed, without_rounded_activations
from tests.zoo.architectures import WINDOW

PROMPT = IDS[2:9]  # GenAI takes id 0 for padding
ROWS = [PROMPT, IDS[9:10], IDS[10:14]]
TURNS = [
    ("append", PROMPT),
    ("generate", 4),
    ("append", IDS[9:14]),
    ("generate", 3),
    ("append", [77]),
    ("generate", 3),
]

both_buffers = pytest.mark.parametrize("shared", [True, False], ids=["shared", "growing"])


@pytest.fixture(scope="module")
def folder(zoo, tmp_path_factory):
    """One file for every kind of buffer and search."""
    return transformed(zoo.model("qwen3", "genai-fp32"), tmp_path_factory.mktemp("genai")).parent


@both_buffers
def test_appended_turns(app, check, folder, shared):
    check("qwen3", app(apps.genai_chat, folder, TURNS, past_present_share_buffer=shared))


@both_buffers
def test_a_prompt_of_one_token(app, check, folder, shared):
    script = [("append", [45]), ("generate", 5)]
    check("qwen3", app(apps.genai_chat, folder, script, past_present_share_buffer=shared))


@both_buffers
@pytest.mark.parametrize("kept", [0, 1, 5])
def test_rewind(app, check, folder, shared, kept):
    script = [("append", PROMPT), ("generate", 4), ("rewind", kept), ("append", [88]), ("generate", 4)]
    seen = app(apps.genai_chat, folder, script, past_present_share_buffer=shared)
    assert seen[4][0] == [*PROMPT[:kept], 88]
    check("qwen3", seen)


@both_buffers
def test_a_right_padded_batch(app, check, folder, shared):
    check("qwen3", app(apps.genai_batch, folder, ROWS, past_present_share_buffer=shared))


def test_beams(zoo, tmp_path, app, check):
    folder = transformed(zoo.model("qwen2", "genai-fp32"), tmp_path).parent
    candidates, seen, parents = [[PROMPT]] * 3, [], []
    for logits, tokens in app(apps.genai_beams, folder, PROMPT, 3):
        beams = []
        for row, contexts in zip(logits, candidates, strict=True):
            parents.append(np.argmin([np.abs(expected("qwen2", c)[0, -1] - row).max() for c in contexts]))
            beams.append(contexts[parents[-1]])
        seen += zip(beams, logits, strict=True)
        candidates = [[[*beam, token] for beam in beams] for token in tokens]
    assert parents[6:] != [0, 1, 2] * 4, "the beams never changed places"
    check("qwen2", seen)


def test_its_own_ngram_drafting(zoo, tmp_path, app):
    folder = transformed(zoo.model("llama", "genai-fp32"), tmp_path).parent
    prompt = [7, 9, 8, 6, 5, *PROMPT]  # it ends in 7, so the first draft is 9, 8, 6, 5, which is rejected
    tokens, outputs, counts = app(apps.genai_draft, folder, prompt, 24)
    assert 0 < counts["draft_tokens_accepted"] < counts["draft_tokens_proposed"]
    wanted = expected("llama", tokens)[:, len(prompt) - 1 :]
    assert tokens[len(prompt) :] == wanted[0, :-1].argmax(axis=-1).tolist()
    # An output of several rows may belong to rejected tokens. GenAI does not tell the position of the others.
    rows = np.concatenate([output for output in outputs if len(output) == 1])
    positions = np.abs(rows[:, None] - wanted[0]).max(axis=-1).argmin(axis=-1)
    assert len(set(positions)) > 4
    assert_parity(rows, wanted[:, positions])


@pytest.mark.parametrize(
    ("arch", "layers"), [("gemma2", [0, 2]), ("qwen2-windowed", [0, 1, 2, 3]), ("qwen2-windowed", [])]
)
def test_a_sliding_window_model_far_past_its_window(zoo, tmp_path, app, check, arch, layers):
    source = zoo.copy(arch, "genai-fp32", tmp_path / "model")
    config = json.loads(source.with_name("genai_config.json").read_text())
    config["model"]["decoder"]["sliding_window"]["layers"] = layers  # an empty list means all
    source.with_name("genai_config.json").write_text(json.dumps(config))
    folder = transformed(source, tmp_path).parent
    script = [("append", IDS[2:]), ("generate", 5 * WINDOW), ("append", IDS[2:]), ("generate", 4)]
    check(arch, app(apps.genai_chat, folder, script, min_length=96))


@pytest.mark.parametrize(
    ("arch", "form", "tolerance"),
    [
        ("llama", "genai-last-logits", FP32),
        ("llama", "genai-fp16", FP16),
        ("lfm2", "genai-fp32", FP32),
        ("qwen3.5", "genai-fp32", FP32),
    ],
)
def test_forms(zoo, tmp_path, app, check, arch, form, tolerance):
    folder = transformed(zoo.model(arch, form), tmp_path).parent
    check(arch, app(apps.genai_chat, folder, TURNS), tolerance)


def test_int4(zoo, tmp_path, app, check):
    path, model = without_rounded_activations("llama", zoo.model("llama", "genai-int4"), tmp_path)
    check(model, app(apps.genai_chat, path.parent, TURNS))


def test_a_step_does_not_copy_a_shared_buffer(app, folder, tmp_path):
    """Only nodes that write in place, from graph input to graph output, yield anything of its size."""

    def output_sizes(max_length):
        (traces := tmp_path / str(max_length)).mkdir()
        overlay = {"model": {"decoder": {"session_options": {"enable_profiling": str(traces / "trace")}}}}
        app(
            apps.genai_chat,
            folder,
            TURNS[:2],
            overlay=overlay,
            max_length=max_length,
            past_present_share_buffer=True,
        )
        events = json.loads(next(traces.iterdir()).read_text())
        return {
            e["name"].removesuffix("_kernel_time"): e["args"]["output_size"]
            for e in events
            if e["cat"] == "Node" and e["args"]["op_name"] != "Reshape"  # which is a view
        }

    small, large = output_sizes(64), output_sizes(512)
    graph = ir.load(folder / "model.onnx").graph
    writers = {value.producer() for value in graph.outputs if value.name.startswith("present")}
    assert {name for name in small if small[name] != large[name]} == {node.name for node in writers}
    for node in writers:
        slots = {"GroupQueryAttention": [(3, 1), (4, 2)], "ScatterND": [(0, 0)]}[node.op_type]
        for past, present in slots:
            assert node.inputs[past].name == node.outputs[present].name.replace("present", "past_key_values")


def test_gemma_4_whose_layers_have_caches_of_two_shapes(zoo, tmp_path, app, check):
    folder = transformed(zoo.model("gemma4", "genai-gemma4"), tmp_path).parent
    check("gemma4", app(apps.genai_chat, folder, TURNS))
