"""One finder for every architecture: tiny random models and real ones against the PyTorch reference."""

import json
import re

import numpy as np
import onnx_ir as ir
import pytest
import torch

import ngm_onnx
from tests.driver import Driver
from tests.parity import FP16, IDS, assert_parity, assert_parity_however_fed, expected, pytorch, transformed
from tests.zoo.architectures import LAYERS, WIDTH

OPTIMUM = [
    *["qwen3", "qwen3-moe", "qwen2", "llama", "mistral", "gemma2", "gemma3", "phi2", "phi3", "granite"],
    *[
        "gpt2",
        "gpt-neox",
        "falcon",
        "opt",
        "bloom",
        "olmo2",
        "cohere",
        "gptj",
        "gpt-bigcode",
        "stablelm",
        "mpt",
    ],
]
GENAI = ["qwen3", "qwen2", "llama", "phi2", "phi3", "granite", "lfm2", "qwen3.5"]


@pytest.mark.parametrize(
    ("arch", "form"),
    [
        *[(arch, form) for arch in OPTIMUM for form in ("optimum", "optimum-nocache")],
        *[(arch, "genai-fp32") for arch in GENAI],
        ("deepseek-v3", "optimum"),
        ("gpt-oss", "optimum"),
        ("gemma2", "genai-unwindowed"),
        ("lfm2", "dynamo-nocache"),
    ],
)
def test_parity(zoo, tmp_path, arch, form):
    found = ngm_onnx.inspect(zoo.model(arch, form))
    assert (found.num_layers, found.hidden_size) == (LAYERS, WIDTH)
    assert_parity_however_fed(transformed(zoo.model(arch, form), tmp_path), IDS, expected(arch, IDS))


def test_ids_beyond_two_bytes_survive_an_fp16_cache(zoo, tmp_path):
    ids = [69_999, 65_536, 65_535, 2049, 4097, *IDS]
    path = transformed(zoo.model("llama-big-vocabulary", "optimum-fp16"), tmp_path)
    assert_parity_however_fed(path, ids, expected("llama-big-vocabulary", ids), FP16)


@pytest.mark.parametrize(
    ("arch", "form"),
    [
        ("qwen3-moe", "optimum"),
        ("gemma3", "optimum"),
        ("gpt2", "optimum"),
        ("falcon", "optimum"),
        ("opt", "optimum"),
        ("bloom", "optimum-o2"),
        ("qwen3", "genai-fp32"),
        ("lfm2", "genai-fp32"),
    ],
)
def test_names_and_the_order_of_nodes_do_not_matter(zoo, tmp_path, arch, form):
    path = zoo.copy(arch, form, tmp_path / "renamed")
    model = ir.load(path)
    ir.external_data.load_to_model(model)
    graph, random = model.graph, np.random.default_rng(0)
    nodes = [graph[int(index)] for index in random.permutation(len(graph))]
    values = [*graph.initializers.values(), *(value for node in nodes for value in node.outputs)]
    for index, named in enumerate([*nodes, *(v for v in values if v.name and not v.is_graph_output())]):
        named.name = f"x{index}"
        named.metadata_props.clear()
    graph.remove(nodes)
    graph.extend(nodes)
    graph.sort()
    ir.save(model, path)
    assert_parity_however_fed(transformed(path, tmp_path), IDS, expected(arch, IDS))


@pytest.mark.parametrize(
    ("arch", "form", "reason"),
    [
        ("bert", "optimum-encoder", "encoder"),
        ("modernbert", "optimum-encoder", "encoder"),
        ("opt-projected", "optimum", "narrower"),
        ("opt-post-norm", "optimum", "residual"),
        ("gemma3", "optimum-fp16", "FLOAT16.*FLOAT"),  # the exporter's fault: no host can feed its cache back
        ("llama", "genai-paged", "[Pp]aged"),
        ("llama", "genai-int8-cache", "(?i)int8"),
    ],
)
def test_what_cannot_be_done_right_is_refused_with_the_reason(zoo, tmp_path, arch, form, reason):
    with pytest.raises(ngm_onnx.NgmError) as refusal:
        ngm_onnx.transform(zoo.model(arch, form), tmp_path / "ngm")
    message = str(refusal.value).replace(str(zoo.model(arch, form).parent), "")
    assert re.search(reason, message) and "\n" not in message
    assert not list(tmp_path.iterdir())


def test_a_config_that_counts_other_layers_than_the_graph_is_refused(zoo, tmp_path):
    path = zoo.copy("llama", "optimum", tmp_path / "model")
    config = json.loads(path.with_name("config.json").read_text())
    path.with_name("config.json").write_text(json.dumps(config | {"num_hidden_layers": 8}))
    with pytest.raises(ngm_onnx.NgmError, match=r"4 layers.*says 8"):
        ngm_onnx.transform(path)


TEXT = "The cat sat on the mat. The dog sat on the log. Then the cat and the dog sat on the"
REAL = 2e-3  # thirty layers, and logits of up to 100


@pytest.mark.real
@pytest.mark.parametrize(("arch", "layers"), [("smollm2", [1, 14, 29]), ("distilgpt2", [1, 2, 5])])
def test_pretrained(zoo, tmp_path, arch, layers):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(zoo.checkpoint(arch)).encode(TEXT)
    settings = {"layers": layers, "scale": 30.0}
    path = transformed(zoo.model(arch), tmp_path, **settings)
    assert_parity_however_fed(path, ids, expected(arch, ids, **settings), REAL)


@pytest.mark.real
def test_smolvlm_with_an_image_in_the_prompt(zoo, tmp_path):
    from PIL import Image, ImageDraw
    from transformers import AutoProcessor

    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((100, 100, 400, 400), fill="red")
    processor = AutoProcessor.from_pretrained(zoo.checkpoint("smolvlm"), do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "What colour is the circle?"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    model, seen = pytorch("smolvlm"), {}
    decoder = model.model.text_model
    with (
        decoder.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True),
        torch.no_grad(),
    ):
        model(**processor(text=prompt, images=[image], return_tensors="pt"))
    embeddings = seen["inputs_embeds"][0].numpy()
    assert len(embeddings) > 64  # the image's positions

    settings = {"layers": [1, 14, 29], "scale": 3.0}
    graph = Driver(transformed(zoo.model("smolvlm-decoder", "genai-embeds"), tmp_path, **settings))
    wanted = expected(model, embeddings, **settings)
    for chunks in (None, [30, len(embeddings) - 34, 1, 1, 1, 1]):  # the first cut lies inside the image
        assert_parity(graph.logits([embeddings], chunks=chunks)[0], wanted, REAL)
