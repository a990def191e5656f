"""`transform` writes no folder that cannot run where its config says it will."""

import json

import pytest

import ngm_onnx


def transform_with(zoo, folder, providers, **session):
    config = zoo.copy("llama", "genai-fp32", folder / "source").with_name("genai_config.json")
    content = json.loads(config.read_text())
    content["model"]["decoder"]["session_options"] |= {"provider_options": providers, **session}
    config.write_text(json.dumps(content))
    return ngm_onnx.transform(config.parent, folder / "out")


@pytest.mark.parametrize(
    ("provider", "session", "reason"),
    [
        ({"webgpu": {"kvCacheQuantizationBits": "4"}}, {}, "kvCacheQuantizationBits"),
        ({"WebGPU": {"kvCacheQuantizationBits": 8}}, {}, "kvCacheQuantizationBits"),
        ({"qnn": {}}, {}, "names the provider qnn"),
        ({"OpenVINO": {"enable_causallm": "True"}}, {}, "names the provider OpenVINO"),
        (
            {"cuda": {"enable_cuda_graph": "1"}},
            {"graph_optimization_level": "ORT_DISABLE_ALL"},
            "optimisation off",
        ),
    ],
)
def test_refused(zoo, tmp_path, provider, session, reason):
    with pytest.raises(ngm_onnx.NgmError, match=reason):
        transform_with(zoo, tmp_path, [{"cpu": {}}, provider], **session)
    assert not (tmp_path / "out").exists()


def test_accepted(zoo, tmp_path):
    providers = [
        {"webgpu": {"kvCacheQuantizationBits": "0", "enableGraphCapture": "1"}},
        {"DML": {}},
        {"cuda": {}},
    ]
    assert transform_with(zoo, tmp_path, providers).memory.history_layers == 1
