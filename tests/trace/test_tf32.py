import pytest
import torch
from torch import backends, nn

from analyzer.trace import Job, trace
from analyzer.trace.isolation.process import process_restored
from tests.nets import Net

pytestmark = pytest.mark.filterwarnings("ignore")
newer = pytest.mark.skipif(not hasattr(backends.cuda.matmul, "fp32_precision"), reason="only allow_tf32 in this torch")
SETTINGS = [
    (lambda: None, "conv rnn"),
    (lambda: setattr(backends.cuda.matmul, "allow_tf32", True), "matmul conv rnn"),
    (lambda: setattr(backends.cudnn, "allow_tf32", False), ""),
    (lambda: torch.set_float32_matmul_precision("high"), "matmul conv rnn"),
    (lambda: torch.set_float32_matmul_precision("medium"), "matmul conv rnn"),
    (lambda: setattr(backends.cudnn, "enabled", False), ""),
    pytest.param(lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"), "matmul conv rnn", marks=newer),
    pytest.param(lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"), "rnn", marks=newer),
    pytest.param(lambda: setattr(backends.cudnn.rnn, "fp32_precision", "ieee"), "conv", marks=newer),
    pytest.param(lambda: setattr(backends, "fp32_precision", "tf32"), "matmul conv rnn", marks=newer),
]


def allowed(body, **options):
    model = Net(body, layer=nn.Linear(8, 8))
    return trace(Job(model, (torch.ones(4, 8),), {}, detail=True, device="cuda", **options)).lifetimes.tf32


@pytest.fixture(autouse=True)
def default_flags(monkeypatch):
    """Torch has no way back to a precision that was never set, so each test pins those that it starts from."""
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    with process_restored(lambda: False):
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = True
        if hasattr(backends.cuda.matmul, "fp32_precision"):
            backends.cuda.matmul.fp32_precision = "none"
        yield


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("change", "kinds"), SETTINGS)
def test_it_follows_torchs_flags(change, kinds, inside):
    if not inside:
        change()
    assert allowed(lambda m, x: (inside and change(), m.layer(x))[1]) == set(kinds.split())


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("rows", [1, 3])
def test_the_setting_of_most_of_the_work_holds(rows, backward):
    def body(m, x):
        backends.cuda.matmul.allow_tf32 = True
        first = m.layer(x[:rows])
        backends.cuda.matmul.allow_tf32 = False
        return first.sum() + m.layer(x[rows:]).sum()

    assert ("matmul" in allowed(body, backward=backward)) == (rows == 3 and not backward)


def test_nvidias_override_turns_it_off(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert allowed(lambda m, x: m.layer(x)) == set()
