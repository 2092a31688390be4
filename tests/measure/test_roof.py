import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from analyzer import AnalysisError
from analyzer.measure import roof

CPU = torch.device("cpu")


@pytest.mark.parametrize("form", [roof._as_product, roof._as_convolution])
def test_the_work_is_what_it_is_taken_for(form):
    work, macs = form(torch.ones(128, 128))
    with FlopCounterMode(display=False) as counter:
        work()
    assert counter.get_total_flops() == 2 * macs


def test_rates_follow_from_the_times(monkeypatch):
    monkeypatch.setattr(roof, "_best_ms", lambda *_: 20.0)
    monkeypatch.setattr(roof, "_BUFFER_BYTES", 4000)
    found = roof.find_roof(CPU, torch.float64, None, None, convolves=False)
    assert found == (pytest.approx(2 * 128**3 / 0.02), 2 * 4000 / 0.02, "float64", ("peak_flops", "bandwidth"))


def test_only_what_is_not_given_is_measured_and_no_random_state_is_used():
    state = torch.get_rng_state()
    found = roof.find_roof(CPU, torch.float32, None, 5e9, convolves=True)
    assert found.peak_flops > 0
    assert (found.bandwidth, found.measured) == (5e9, ("peak_flops",))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_dtype_without_a_product_asks_for_the_figures():
    with pytest.raises(AnalysisError, match="in bool; pass peak_flops="):
        roof.find_roof(CPU, torch.bool, None, 5e9, convolves=False)


@pytest.fixture
def tf32_restored():
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


@pytest.mark.gpu
@pytest.mark.usefixtures("tf32_restored")
@pytest.mark.parametrize(
    ("allowed", "fastest", "capability", "dtype", "label"),
    [
        ("cudnn", roof._as_convolution, (8, 0), torch.float32, "tf32"),
        ("cudnn", roof._as_product, (8, 0), torch.float32, "float32"),
        ("matmul", roof._as_product, (8, 0), torch.float32, "tf32"),
        ("matmul", roof._as_convolution, (8, 0), torch.float32, "float32"),
        ("matmul", roof._as_product, (7, 5), torch.float32, "float32"),
        ("matmul", roof._as_product, (8, 0), torch.float16, "float16"),
    ],
)
def test_the_roof_is_named_for_the_precision_that_set_it(monkeypatch, allowed, fastest, capability, dtype, label):
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = allowed == "matmul", allowed == "cudnn"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(roof, "_matmul_rate", lambda device, dtype, form: 2e12 if form is fastest else 1e12)
    found = roof.find_roof(torch.device("cuda", 0), dtype, None, 5e9, convolves=True)
    assert (found.peak_flops, found.dtype) == (2e12, label)
    assert roof.find_roof(CPU, dtype, None, 5e9, convolves=True).dtype != "tf32"
