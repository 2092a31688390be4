"""The mock GPU itself. Tests marked ``gpu`` hold on a real one too."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.mock_gpu import ON_MOCK, ChildError, build, needs_mock_gpu, on_mock_gpu

GIB = 2**30


def fill_the_device():
    def take(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    seen = {"on mock": ON_MOCK, "capability": torch.cuda.get_device_capability(), "empty": torch.cuda.mem_get_info()}
    held = take(30 * GIB)
    seen["held"], seen["other device"] = torch.cuda.mem_get_info(), torch.cuda.mem_get_info(1)
    with pytest.raises(torch.OutOfMemoryError):
        take(10 * GIB + 1)
    del held
    take(40 * GIB)  # which fits only if the cached block is given back
    seen["full"] = torch.cuda.mem_get_info()
    return seen


@needs_mock_gpu
def test_memory_runs_out_and_is_given_back():
    assert on_mock_gpu(fill_the_device, sm=86, memory=40 * GIB) == {
        "on mock": True,
        "capability": (8, 6),
        "empty": (40 * GIB, 40 * GIB),
        "held": (10 * GIB, 40 * GIB),
        "other device": (40 * GIB, 40 * GIB),
        "full": (0, 40 * GIB),
    }


@needs_mock_gpu
def test_an_error_comes_back_with_its_traceback():
    with pytest.raises(ValueError, match="seven") as caught:
        on_mock_gpu(int, "seven")
    assert "in answer_to" in str(caught.value.__cause__)
    with pytest.raises(ChildError, match="ended with status 3"):
        on_mock_gpu(os._exit, 3)


@needs_mock_gpu
def test_the_command_passes_on_its_settings_and_the_exit_status():
    code = """if True:
        import ctypes, sys
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        ctypes.CDLL(None).cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
        sys.exit(total.value + ctypes.CDLL(None).compute_capability())
    """
    command = [sys.executable, "-m", "tests.mock_gpu", "--sm", "75", "--memory", "100", "-c", code]
    assert subprocess.run(command).returncode == 100 + 75


@needs_mock_gpu
def test_a_compile_error_is_a_failure(tmp_path, monkeypatch):
    (tmp_path / "broken.c").write_text("int broken(void) { return undeclared; }")
    monkeypatch.setattr(build, "_NATIVE", tmp_path)
    with pytest.raises(RuntimeError, match="undeclared"):
        build._compile(tmp_path)


@pytest.mark.gpu
def test_small_copies_keep_their_values():
    assert torch.tensor([3, 5]).pin_memory().cuda().tolist() == [3, 5]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")  # torch warns of weights that are not where cuDNN says
@pytest.mark.parametrize(("layer", "options"), [(nn.RNN, {}), (nn.GRU, {}), (nn.LSTM, {"proj_size": 2})])
def test_recurrent_weights_lie_in_one_block(layer, options):
    rnn = layer(3, 5, num_layers=2, bidirectional=True, dropout=0.5, **options).cuda()
    rnn(torch.ones(4, 7, 3, device="cuda"))[0].sum().backward()
    places = sorted((weight.data_ptr(), weight.nbytes) for weight in rnn.parameters())
    assert [start + size for start, size in places[:-1]] == [start for start, _ in places[1:]]


@pytest.mark.gpu
def test_a_training_step_takes_the_kernels_of_a_gpu():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(6, 8)).cuda()
    with torch.autocast("cuda"):
        x = model(torch.ones(2, 3, 8, 8, device="cuda"))
        y = nn.functional.scaled_dot_product_attention(x, x, x)
    assert y.dtype == torch.float16
    assert y.grad_fn.name().startswith("ScaledDotProduct")
    torch.fft.rfft(y.float()).real.sum().backward()
    assert all(weight.grad.is_cuda for weight in model.parameters())
