import json

import numpy as np
import pytest
import torch
from PIL import Image

import ngm_onnx
from ngm_onnx.cli import main
from tests import parity
from tests.measure import texts


@pytest.mark.parametrize("form", ["optimum", "optimum-merged", "genai-fp32"])
def test_the_curves_and_maps_are_those_of_pytorch(form, tmp_path):
    model = texts.with_word_tokens(tmp_path / "model", form=form)
    model = parity.transformed(model, tmp_path, layers=[1], ngrams=[3], scale=2)
    found = ngm_onnx.alignment(model, texts.write(tmp_path / "text.jsonl", [parity.IDS]))
    with torch.no_grad():
        e, *h, _ = parity.pytorch("llama")(
            torch.tensor([parity.IDS]), output_hidden_states=True
        ).hidden_states
    h, g = torch.cat(h), torch.stack([e[0, max(t - 2, 0) : t + 1].sum(0) / 3 for t in range(e.shape[1])])
    cosines = torch.cosine_similarity(h, g, dim=-1)[:, 1:]
    injection = 2 * cosines.relu() * (g.norm(dim=-1) / h.norm(dim=-1))[:, 1:]
    for actual, expected in [
        (found.cosine[0][:3], cosines.mean(1)),
        (found.gate_open[0][:3], (cosines > 0).float().mean(1)),
        (found.injection[:3], injection.mean(1)),
        (found.maps[1], torch.cosine_similarity(h[1, :, None], g, dim=-1)),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert found.cosine[0][0] > 2 * max(abs(found.shuffled_cosine[0][0]), abs(found.random_cosine[0][0]))


def test_the_picture_shows_the_result(tmp_path, figures):
    model = parity.transformed(texts.with_word_tokens(tmp_path / "model"), tmp_path, layers=[1, 3])
    found = ngm_onnx.alignment(model, texts.write(tmp_path / "text.jsonl", [parity.IDS]))
    ngm_onnx.draw_alignment(found, tmp_path / "out.png")
    panels = {axes.get_title(): axes for axes in figures[0].axes}
    curves = {
        "Cosine with the stream": {
            "own 2-gram": found.cosine[0],
            "own 3-gram": found.cosine[1],
            "another position's": np.mean(found.shuffled_cosine, 0).tolist(),
            "a random vector": np.mean(found.random_cosine, 0).tolist(),
        },
        "How often the gate opens": {"2-gram": found.gate_open[0], "3-gram": found.gate_open[1]},
    }
    for title, wanted in curves.items():
        assert {line.get_label(): list(line.get_ydata()) for line in panels[title].lines} == wanted
    injection = panels["Injection ÷ stream, at scale 6"]
    assert injection.lines[0].get_xydata().tolist() == [*map(list, enumerate(found.injection))]
    assert [shade.get_center()[0] for shade in injection.patches] == pytest.approx([1, 3])
    for layer in (1, 3):
        panel = panels[f"Cosines across positions, after layer {layer}"]
        assert panel.images[0].get_array().tolist() == found.maps[layer]
        assert [label.get_text() for label in panel.get_yticklabels()] == found.map_tokens


def test_the_command_draws_any_text(zoo, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("It costs $\\frac{ or $5,\n\tsay 日本.", encoding="utf-8")
    arguments = ["inspect", str(zoo.model("llama")), "--text", str(text), "--plot"]
    assert main([*arguments, str(tmp_path / "out.png"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert len(found["alignment"]["injection"]) == found["num_layers"] == 4
    assert np.asarray(Image.open(tmp_path / "out.png")).std() > 20
    assert main([*arguments, str(text)]) == 1
    assert "must end in .png" in capsys.readouterr().err
