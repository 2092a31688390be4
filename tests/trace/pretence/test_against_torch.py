"""Our choices for CUDA beside torch's own, which take a GPU or the mock one."""

import gc
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from analyzer import analyze
from analyzer.trace import AssumedGpu, Job, trace
from analyzer.trace.devices.assumed import assuming
from analyzer.trace.devices.cuda_attention import EFFICIENT, FLASH, attention_kernel
from analyzer.trace.pretence.autocast import RULES
from tests.mock_gpu import needs_mock_gpu, on_mock_gpu
from tests.nets import Net

pytestmark = pytest.mark.filterwarnings("ignore")
KERNELS = {SDPBackend.FLASH_ATTENTION: FLASH, SDPBackend.EFFICIENT_ATTENTION: EFFICIENT, SDPBackend.MATH: None}


def test_every_rule_of_this_torchs_autocast_is_listed():
    names = torch._C._dispatch_get_all_op_names()
    ruled = {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")}
    ruled = {name for name in ruled if "name" not in name.lower()}  # stand-ins have no named dimensions
    # cuDNN's recurrent kernel is cast by its caller in fused.py.
    assert {name[6:] for name in ruled if name.startswith("aten::")} - {"_cudnn_rnn"} <= RULES.keys()


def wrong_attention_choices():
    wrong, total = [], 0
    grid = itertools.product(
        (torch.float16, torch.bfloat16, torch.float32, torch.float64),
        ((1, 1), (6, 6), (20, 20), (64, 64), (64, 32), (200, 200), (256, 256), (512, 512)),  # widths of keys and values
        ((2, 4, 9), (2, 2, 9), (2, 1, 9), (2, 4, 7), (1, 4, 9)),  # the keys' batch, heads and length
        ("plain", "causal", "mask", "dropout", "grouped", "transposed", "three dimensions"),
        (False, True),
    )
    for dtype, (width, value_width), keys, form, trains in grid:
        shapes = (2, 4, 9, width), (*keys, width), (*keys, value_width)
        operands = [torch.empty(shape, dtype=dtype, device="cuda", requires_grad=trains) for shape in shapes]
        if form in ("transposed", "three dimensions"):
            operands = [x.mT.contiguous().mT if form == "transposed" else x[0].detach() for x in operands]
        a = dict(zip(("query", "key", "value"), operands), is_causal=form == "causal", enable_gqa=form == "grouped")
        a |= {"dropout_p": 0.1 * (form == "dropout")}
        a |= {"attn_mask": torch.empty(9, keys[2], dtype=dtype, device="cuda")} if form == "mask" else {}
        with assuming(AssumedGpu.like(operands[0].device)):
            total += 1
            if attention_kernel(a) != KERNELS[SDPBackend(torch._fused_sdp_choice(**a))]:
                wrong.append((dtype, shapes, form, trains))
    return wrong, total


@needs_mock_gpu
@pytest.mark.parametrize("sm", [75, 86, 90])
def test_attention_takes_torchs_kernel(sm):
    assert on_mock_gpu(wrong_attention_choices, sm=sm) == ([], 4 * 8 * 5 * 7 * 2)


def tensor(*shape, dtype=torch.bfloat16, order=None):
    made = torch.empty(shape, dtype=dtype, device="meta").permute(order or tuple(range(len(shape))))
    return made.requires_grad_(dtype.is_floating_point)


def heads(count=8, width=64, dtype=torch.bfloat16, length=1000):
    return tensor(2, length, count, width, dtype=dtype, order=(0, 2, 1, 3))


def attention(**options):
    return lambda *operands: F.scaled_dot_product_attention(*operands, **options)


HALF, FULL = torch.float16, torch.float32
CALLS = {
    "flash": (attention(is_causal=True, dropout_p=0.1), heads(), heads(), heads()),
    "flash, grouped": (attention(enable_gqa=True), heads(), heads(2), heads(2)),
    "flash, padded": (attention(), *(heads(width=36) for _ in "qkv")),
    "flash, few rows": (attention(), heads(1, 128), heads(1, 128), heads(1, 128)),
    "flash, no batch": (attention(), *(tensor(8, 1000, 64) for _ in "qkv")),
    "flash, one key head": (attention(), heads(), heads(1), heads(1)),
    "unfused on CUDA alone": (attention(), *(heads(2, dtype=torch.float64) for _ in "qkv")),
    "efficient": (attention(), *(heads(dtype=FULL) for _ in "qkv")),
    "efficient, wide": (attention(), *(heads(2, 512) for _ in "qkv")),
    "efficient, masked": (attention(), *(heads(length=999) for _ in "qkv"), tensor(2, 1, 999, 999, dtype=torch.bool)),
    "efficient, learnt bias": (attention(), heads(), heads(), heads(), tensor(1, 8, 1000, 1000)),
    "unfused": (attention(dropout_p=0.1), *(heads(width=6, dtype=FULL) for _ in "qkv")),
    "dropout": (F.dropout, tensor(2048, 2048)),
    "RMS norm": (lambda x, weight: F.rms_norm(x, (2048,), weight), tensor(2048, 2048), tensor(2048)),
    "softmax to float32": (lambda x: x.softmax(-1, dtype=FULL), tensor(1024, 2048, dtype=HALF)),
    "log_softmax to float32": (lambda x: x.log_softmax(-1, dtype=FULL), tensor(1024, 2048, dtype=HALF)),
    "softmax of bfloat16": (lambda x: x.softmax(-1, dtype=FULL), tensor(1024, 2048)),
    "layer norm, transposed": (lambda x: F.layer_norm(x, (512,)), tensor(512, 4096, order=(1, 0))),
    "group norm, channels last": (lambda x: F.group_norm(x, 8), tensor(8, 64, 64, 64, order=(0, 3, 1, 2))),
    "a bias": (F.linear, tensor(4096, 512), tensor(768, 512), tensor(768)),
    "embedding": (F.embedding, tensor(8, 1024, dtype=torch.int64), tensor(5000, 512)),
    "mse_loss": (F.mse_loss, tensor(1024, 2048), tensor(1024, 2048).detach()),
    "a sum of booleans": (lambda x: (x > 0).sum(-1) * x[:, 0], tensor(1024, 2048)),
    "sort of many rows": (lambda x: x.sort()[0], tensor(256, 8192)),
    "sort": (lambda x: x.sort()[0], tensor(32, 32768)),
    "roll": (lambda x: x.roll((3, 3), (0, 1)), tensor(1024, 2048)),
    "GRU cell": (
        lambda x, h, *weights: torch.gru_cell(x, h, *weights),
        *(tensor(*shape) for shape in ((2048, 256), (2048, 512), (1536, 256), (1536, 512))),
    ),
    "LSTM cell": (
        lambda x, h, *weights: torch.lstm_cell(x, (h, h), *weights)[0],
        *(tensor(*shape) for shape in ((2048, 256), (2048, 512), (2048, 256), (2048, 512))),
    ),
}


def requested_peak(run):
    """The most bytes that ``run`` has asked the allocator for at once, less those that were there."""
    run()  # cuBLAS takes its workspace
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.gpu
@pytest.mark.parametrize(  # in inference, a recurrent cell has the CPU's temporaries
    ("name", "backward"), [(name, on) for name in CALLS for on in (False, True) if on or "cell" not in name]
)
def test_peak_of_one_call(name, backward):
    function, *inputs = CALLS[name]
    real = [torch.zeros_like(x, device="cuda").requires_grad_(x.requires_grad) for x in inputs]

    def run():
        with torch.set_grad_enabled(backward):
            loss = function(*real).sum() if backward else function(*real)
        if backward:
            loss.backward()
        for x in real:
            x.grad = None

    job = Job(Net(lambda m, *x: function(*x)), tuple(inputs), {}, backward=backward, device="cuda")
    job.gpu = AssumedGpu.like(real[0].device)
    with sdpa_kernel(list(KERNELS)):
        ours = max(itertools.accumulate(event.nbytes for event in trace(job).lifetimes.events))
        assert ours == pytest.approx(requested_peak(run), rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["meta", "cuda"])
@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.GRU, nn.GRUCell])
def test_tensors_that_are_really_on_a_gpu_are_traced_without_a_real_run(layer, weights):
    x = torch.ones(4, 3)
    report = analyze(layer(3, 5, device=weights), x.cuda(), backward=True)
    assert report == analyze(layer(3, 5), x, backward=True, device="cuda")
    assert (report.flops, report.notes) == (analyze(layer(3, 5), x, backward=True).flops, ())
    assert analyze(layer(3, 5, device=weights), x.cuda(), device="cpu") == analyze(layer(3, 5), x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "mask", [{"attn_mask": (1024, 1024)}, {"key_padding_mask": (4, 1024)}, {"attn_mask": (2048, 2048)}]
)
def test_the_fast_path_of_attention_holds_its_scores(mask):
    [(_, length)] = mask.values()
    layer, x = nn.MultiheadAttention(256, 8, batch_first=True).eval().cuda(), torch.zeros(4, length, 256, device="cuda")
    kwargs = {name: torch.zeros(shape, dtype=torch.bool, device="cuda") for name, shape in mask.items()}
    report = analyze(layer, (x, x, x), {**kwargs, "need_weights": False})
    with torch.no_grad():
        real = requested_peak(lambda: layer(x, x, x, need_weights=False, **kwargs))
    assert report.memory.peak - report.memory.params - report.memory.inputs == pytest.approx(real, rel=0.05)
    assert "fast path" in report.notes[0]


@pytest.mark.gpu
def test_lazy_layers_on_a_gpu():
    model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d()).cuda()
    assert analyze(model, torch.ones(4, 6, device="cuda"), backward=True).params == 6 * 5 + 5 + 2 * 5


@pytest.mark.gpu
def test_padded_heads_are_not_counted_in_a_real_run_either():
    model = Net(lambda m, x: (x.data_ptr(), F.scaled_dot_product_attention(*[x * m.scale] * 3))[1])
    model.scale = nn.Parameter(torch.ones((), device="cuda"))
    report = analyze(model, torch.ones(3, 2, 9, 20, dtype=HALF, device="cuda"), backward=True)
    assert report.total(phase="backward") == 2 * 3 * 2 * 9 * 9 * (20 + 20)
