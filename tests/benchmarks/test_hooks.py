import torch
import transformers

import ngm_onnx
from benchmarks import hooks
from tests import parity


@torch.no_grad()
def test_hooks_match_the_reference_with_padding_and_a_cropped_cache():
    model, rows = parity.pytorch("llama"), [parity.IDS, parity.IDS[5:]]
    ids = torch.tensor([rows[0], [9] * 5 + rows[1]])
    mask = torch.tensor([[1] * 20, [0] * 5 + [1] * 15])
    cache, logits = transformers.DynamicCache(), []
    with hooks.NgmHooks(model, ngm_onnx.NgmSettings(**parity.NGM)).attached():
        for start, end in [(0, 6), (6, 7), (7, 8), (8, 19), (19, 20)]:
            for tokens in (ids.flip(1), ids):  # first a draft that is turned down
                cache.crop(start)
                output = model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
            logits.append(output.logits)
    for actual, row in zip(torch.cat(logits, 1), rows, strict=True):
        parity.assert_parity(actual[-len(row) :], parity.expected("llama", row))


def test_the_script_runs(zoo, tmp_path, capsys):
    model = ngm_onnx.transform(zoo.model("llama"), tmp_path / "ngm").model
    options = ["--lengths", "16", "--batches", "2", "--seconds", "0.05", "--loads", "2"]
    hooks.main([str(zoo.checkpoint("llama")), str(model), *options])
    _, prefill, decode = capsys.readouterr().out.splitlines()
    assert prefill.startswith("prefill") and decode.startswith("decode")
