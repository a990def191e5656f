import onnxruntime
import pytest

from benchmarks import cuda

has_gpu = "CUDAExecutionProvider" in onnxruntime.get_available_providers()


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not has_gpu, reason="needs a GPU"))]
)
def test_the_whole_script_at_a_tiny_shape(device, capsys):
    options = ["--lengths", "16", "--batches", "1", "--seconds", "0.05", "--loads", "1"]
    assert cuda.main(["--device", device, "--shapes", "tiny", *options]) == 0
    assert "peak memory" in capsys.readouterr().out


@pytest.mark.skipif(has_gpu, reason="needs CUDA to be missing")
def test_it_stops_without_cuda(capsys):
    assert cuda.main([]) == 1
    assert "no CUDA provider" in capsys.readouterr().err
