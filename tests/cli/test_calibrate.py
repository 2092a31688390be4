import time

import pytest
import torch

from analyzer import estimate
from analyzer.estimates import as_gpu
from analyzer.measure import calibration, rates
from analyzer.predict.catalog import GPUS
from analyzer.trace.devices.tf32 import allows_tf32
from tests.mock_gpu import ON_MOCK


@pytest.fixture
def brief(monkeypatch):
    for name, value in {"_SUSTAINED_MS": 0, "_MOST_CALLS": 20, "_LAUNCH_ROUNDS": 3}.items():
        monkeypatch.setattr(rates, name, value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-o card.json", "there is no GPU to measure"),
        ("--like h1000", "did you mean 'h100'"),
        ("-o card.csv", "use .json"),
        ("-o missing/card.json", "does not exist"),
        ("--name ' '", "--name is empty"),
        ("h100", "unrecognized arguments: h100"),
    ],
)
def test_bad_input(cli, monkeypatch, line, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert message in cli.error(f"calibrate {line}")
    assert not list(cli.folder.glob("card.*"))


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "message"), [("cpu", "only a GPU"), ("cuda:99", "the last GPU is")])
def test_a_device_that_is_no_gpu_at_hand(cli, device, message):
    assert message in cli.error(f"calibrate --device {device}")


@pytest.mark.gpu
@pytest.mark.skipif(not ON_MOCK, reason="a real GPU's rates are possible")
@pytest.mark.parametrize("like", ["", "--like h100"])
def test_where_kernels_take_no_time_the_rates_are_refused_and_the_file_serves(cli, brief, like):
    status, out, err = cli(f"calibrate --device cuda:1 --name mine {like} -o card.json")
    gpu = as_gpu("card.json")
    assert (status, err.count("impossible"), gpu.efficiency) == (0, 3, {})
    assert (gpu.name, gpu.memory, gpu.sms) == ("mine", torch.cuda.get_device_properties(1).total_memory, 132)
    assert gpu.peak_flops == (GPUS["h100"].peak_flops if like else {}) and "--gpu card.json" in out
    assert estimate(torch.nn.Linear(7, 5), torch.ones(3, 7), gpu="card.json").fits


@pytest.mark.gpu
def test_tf32_is_off_meanwhile_and_the_process_is_left_as_it_was(brief, monkeypatch):
    def state():
        return allows_tf32("matmul"), torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()

    seen, product = set(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda *x, out: (seen.add(allows_tf32("matmul")), product(*x, out=out)))
    torch.set_float32_matmul_precision("high")
    try:
        before = state()
        calibration.calibrate()
        assert (state(), torch.get_float32_matmul_precision(), seen) == (before, "high", {False})
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
def test_a_gpu_whose_memory_is_nearly_all_taken(brief):
    torch.cuda.empty_cache()
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 200 * 2**20, dtype=torch.uint8, device="cuda")
    gpu, _, warnings = calibration.calibrate()
    del taken
    torch.cuda.empty_cache()
    assert gpu.launch_us > 0 and gpu.memory == torch.cuda.get_device_properties(0).total_memory
    assert not ON_MOCK or "too little free memory to measure the element-wise kernel" in " ".join(warnings)


@pytest.mark.real_gpu
def test_a_real_gpu_sustains_what_a_plain_timing_shows():
    began = time.perf_counter()
    gpu, _, warnings = calibration.calibrate()
    assert time.perf_counter() - began < 30 and not any("impossible" in warning for warning in warnings)
    assert 0.5 < gpu.efficiency["memory"] <= 1 and 0.3 < gpu.efficiency["float32"] <= 1 and 1 < gpu.launch_us < 50
    x = torch.randn(2**27, device="cuda")
    x.neg()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(200):
        x.neg()
    torch.cuda.synchronize()
    plain = 200 * 2 * x.nbytes / (time.perf_counter() - began)
    assert gpu.efficiency["memory"] * gpu.bandwidth == pytest.approx(plain, rel=0.15)
