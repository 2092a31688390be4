"""Code that is written for a GPU, analysed without one."""

import functools
import threading

import pytest
import torch
from torch import nn
from torch.cuda.amp import autocast
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from analyzer import AnalysisError, analyze
from analyzer.trace import AssumedGpu
from analyzer.trace.pretence.building import building_without_gpu
from handles import Cost
from tests.nets import Net, dense

pytestmark = pytest.mark.filterwarnings("ignore")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch turns autocast off only without a GPU")
USES_AUTOCAST = True
MACS = 4 * 6 * 5


def call(body, device="meta"):
    return Net(body, layer=dense(6, 5, device=device)), torch.ones(4, 6, device=device)


def in_block(block, x):
    with block:
        return x


def on_default_device(x):
    with torch.device("cuda"):
        return x + torch.ones(6) + torch.tensor([1.0])


ASKING = {
    "cuda()": lambda x: x.cuda(),
    "cuda(0, True)": lambda x: x.cuda(0, non_blocking=True),
    "to a name": lambda x: x.to("cuda:0", torch.float32),
    "to an index": lambda x: x.to(0),
    "to by keyword": lambda x: x.to(device=torch.device("cuda")),
    "factory": lambda x: x + torch.arange(6, device="cuda"),
    "from data": lambda x: x * torch.tensor([1.0] * 6, device="cuda"),
    "like": lambda x: x + torch.randn_like(x, device="cuda"),
    "default device": on_default_device,
    "type": lambda x: x.type(torch.cuda.FloatTensor),
    "legacy constructor": lambda x: x + torch.cuda.FloatTensor(4, 6).fill_(0),
    "generator": lambda x: x + torch.randn(6, device="cuda", generator=torch.Generator("cuda").manual_seed(3)),
    "pinned": lambda x: x + torch.ones(6).pin_memory().to("cuda", non_blocking=True),
    "autocast": lambda x: in_block(torch.autocast("cuda", torch.bfloat16), x),
    "old autocast": lambda x: in_block(torch.cuda.amp.autocast(), x),
    "stream": lambda x: in_block(torch.cuda.stream(torch.cuda.Stream()), x.cuda()),
    "device block": lambda x: in_block(torch.cuda.device(0), x.cuda()),
    "synchronize": lambda x: torch.cuda.synchronize() or x.cuda(),
}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("weights", ["meta", "cpu"])
@pytest.mark.parametrize("name", ASKING)
def test_a_model_that_asks_for_cuda_gets_it_with_a_note(name, weights, backward):
    model, x = call(lambda m, x: m.layer(ASKING[name](x)), weights)
    report = analyze(model, x, backward=backward)
    assert (report.macs, report.memory.device) == (MACS * (1 + backward), "cuda")
    assert ["as on CUDA" in note for note in report.notes] == [True]
    assert analyze(model, x, backward=backward, device="cuda").notes == ()


def test_an_assertion_that_a_tensor_is_on_the_gpu_asks_for_it_too():
    def body(m, x):
        assert x.is_cuda
        return m.layer(x)

    assert analyze(*call(body)).memory.device == "cuda"


def test_an_error_that_only_mentions_cuda_does_not_move_the_model():
    def body(m, x):
        if type(x).__name__ != "Tensor":
            raise TypeError("only plain tensors, on the CPU or on CUDA")
        return m.layer(x)

    report = analyze(*call(body, "cpu"))
    assert (report.memory.device, ["run for real" in note for note in report.notes]) == ("cpu", [True])


def test_the_cpu_is_not_left_when_it_was_chosen():
    with pytest.raises(AnalysisError, match=r'asks for CUDA \(test_as_on_cuda.py:\d+\), but device="cpu"'):
        analyze(*call(lambda m, x: m.layer(x.cuda())), device="cpu")
    with pytest.raises(AnalysisError, match="no device named 'tpu'"):
        analyze(*call(lambda m, x: x), device="tpu")


def test_autocast_that_is_off_asks_for_nothing():
    report = analyze(*call(lambda m, x: m.layer(in_block(torch.autocast("cuda", enabled=False), x))))
    assert (report.memory.device, report.notes) == ("cpu", ())


def test_tensors_say_where_they_are():
    def body(m, x):
        made = [x, m.layer.weight, x.new_zeros(2), x.new_tensor([1]), x.cpu().to(x), x.cuda(1), x.cpu(), torch.ones(2)]
        seen.extend((str(t.device), t.is_cuda, t.get_device()) for t in made)
        seen.extend((x.type(), torch.cuda.is_available(), torch.cuda.get_device_capability()))

    seen = []
    analyze(*call(body), device=torch.device("cuda:0"))
    places = [("cuda:0", True, 0)] * 5 + [("cuda:1", True, 1)] + [("cpu", False, -1)] * 2
    assert seen == [*places, "torch.cuda.FloatTensor", True, (8, 0)]


def test_what_lies_on_the_host_takes_none_of_the_gpus_memory():
    def peak(device):
        return analyze(*call(lambda m, x: torch.ones(1000, device=device) * 2), device="cuda").memory.peak

    assert (peak("cpu"), peak("cuda")) == (4 * (30 + 24), 4 * (30 + 24 + 2 * 1000))


def test_torchs_own_python_may_pass_a_device_on():
    layer, x = nn.MultiheadAttention(8, 2, add_zero_attn=True), torch.ones(5, 3, 8)
    assert analyze(layer, (x, x, x), device="cuda", backward=True).notes[1:] == ()


def test_values_on_the_gpu_can_be_read():
    def body(m, x):
        rows = (torch.arange(9, device=x.device)[[1, 2]] + torch.tensor([0, 0], device="cuda")).sum()
        return m.layer(x[: rows.cpu().numpy().item()])

    assert analyze(*call(body), device="cuda").macs == 3 * 6 * 5


@pytest.mark.parametrize("backward", [False, True])
def test_a_model_that_routes_by_its_weights_keeps_cudas_kernels(backward):
    def body(m, x):
        heads = F.dropout(m.layer(x), 0.5).repeat(1, 8).view(1, 1, 4, 40)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)
        return m.layer(x.cuda()[torch.where(mixed[0, 0, :, 0].abs() >= 0)])

    report = analyze(*call(body, "cpu"), device="cuda", backward=backward)
    assert report.total(phase="forward") == 2 * MACS + 2 * 4 * 4 * 40
    assert report.memory.device == "cuda"
    assert ["depends on the data" in note for note in report.notes] == [True]


def test_a_model_that_must_run_for_real_says_that_its_memory_is_the_cpus():
    report = analyze(*call(lambda m, x: (m.layer(x), x.data_ptr()), "cpu"), device="cuda")
    assert (report.macs, report.memory.device) == (MACS, "cpu")
    assert any("the CPU's and not CUDA's" in note for note in report.notes)


def test_dropout_keeps_a_boolean_mask():
    x = torch.ones(100, 30, requires_grad=True)
    saved = (analyze(nn.Dropout(), x, backward=True, device=device).memory.saved for device in ("cpu", "cuda"))
    assert list(saved) == [4 * 3000, 3000]


def heads(length=64, width=16, count=2, dtype=torch.bfloat16):
    return torch.empty(3, count, length, width, dtype=dtype, device="meta", requires_grad=True)


def attention(**options):
    return Net(lambda m, *operands: F.scaled_dot_product_attention(*operands, **options))


def features(*shape, dtype=torch.float32):
    return torch.ones(*shape, dtype=dtype, requires_grad=True)


PACKED = nn.utils.rnn.pack_padded_sequence(torch.ones(4, 2, 3), [4, 2])
FUSED = {
    "attention": (attention(), (heads(),) * 3),
    "attention with dropout": (attention(dropout_p=0.1), (heads(),) * 3),
    "padded heads": (attention(is_causal=True), (heads(width=20),) * 3),
    "grouped heads": (attention(enable_gqa=True), (heads(count=4), heads(), heads())),
    "a learnt bias": (attention(), (*(heads(30),) * 3, heads(30, 30))),
    "a learnt bias, and no batch": (attention(), (*(features(2, 30, 16),) * 3, features(2, 30, 30))),
    "fused only on the CPU": (attention(), (heads(dtype=torch.float64),) * 3),
    "dropout": (nn.Dropout(), features(4, 6)),
    "RMS norm": (nn.RMSNorm(6), features(4, 6)),
    "softmax": (Net(lambda m, x: x.softmax(-1, dtype=torch.float32)), features(4, 6, dtype=torch.float16)),
    "LSTM": (nn.LSTM(3, 5, 2, bidirectional=True, dropout=0.1), features(4, 2, 3)),
    "projected LSTM": (nn.LSTM(3, 5, proj_size=2, batch_first=True), features(4, 2, 3)),
    "packed GRU": (nn.GRU(3, 5), PACKED),
    "RNN": (nn.RNN(3, 5, bias=False), features(4, 3)),
    "GRU cell": (nn.GRUCell(3, 5), features(2, 3)),
    "LSTM cell": (nn.LSTMCell(3, 5), features(2, 3)),
    "grid_sample": (Net(lambda m, *x: F.grid_sample(*x, align_corners=True)), (features(2, 3, 4, 2),) * 2),
    "batch norm in bfloat16": (nn.BatchNorm1d(6).bfloat16(), features(4, 6, dtype=torch.bfloat16)),
    "lazy": (nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d()), features(4, 6)),
}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", FUSED)
def test_counts_are_the_same_on_both_devices(name, checkpointed):
    model, inputs = FUSED[name]
    if checkpointed:
        model = Net(lambda m, *x: checkpoint(m.inner, *x, use_reentrant=False), inner=model)
    cpu, cuda = (analyze(model, inputs, backward=True, device=device) for device in ("cpu", "cuda"))
    for metric in ("macs", "flops", "activations"):
        assert (cuda.by_module(metric), cuda.by_phase(metric)) == (cpu.by_module(metric), cpu.by_phase(metric))
    assert (cuda.unknown_ops, cuda.memory.device, cuda.memory.gradients) == ({}, "cuda", cpu.memory.gradients)
    assert [note for note in cuda.notes if "no fused kernel on cuda" not in note] == []


@pytest.mark.parametrize("lengths", [[4, 2], torch.tensor([4, 2])])
def test_a_packed_batch_trains_without_weights(lengths):
    def body(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths if isinstance(lengths, list) else lengths.cpu())
        return nn.utils.rnn.pad_packed_sequence(m.rnn(packed)[0])[0]

    model, x = Net(body, rnn=nn.GRU(3, 5)), features(4, 2, 3)
    expected = analyze(model, (x, lengths), backward=True).by_phase("flops")
    report = analyze(model.to("meta"), (x, lengths), backward=True, device="cuda")
    assert (report.by_phase("flops"), report.notes) == (expected, ())


def test_bytes_are_those_of_cudas_own_backward_kernels():
    report = analyze(nn.Dropout(), features(100, 30), backward=True, device="cuda")
    moved = report.by_operator("bytes", phase="backward")
    assert "mul" not in moved
    assert [amount for name, amount in moved.items() if "dropout" in name] == [(4 + 1 + 4) * 3000]


def dtype_of(body, *inputs, dtype=torch.bfloat16):
    def under_autocast(m, *x):
        with torch.autocast("cuda", dtype):
            seen.append(body(*x).dtype)

    seen = []
    analyze(Net(under_autocast), inputs, device="cuda")
    return seen[0]


def test_autocast_has_cudas_lists():
    full, half = torch.ones(4, 4), torch.ones(4, 4, dtype=torch.bfloat16)
    assert dtype_of(torch.matmul, full, full) == dtype_of(torch.nn.functional.linear, full, half) == torch.bfloat16
    assert dtype_of(lambda x: x.softmax(-1), half) == dtype_of(lambda x: F.layer_norm(x, (4,)), half) == torch.float32
    assert dtype_of(F.cross_entropy, half, torch.ones(4, dtype=torch.int64)) == torch.float32  # by a piece of it
    assert dtype_of(lambda x: F.conv1d(x, x[..., None], padding="same"), full) == torch.bfloat16
    assert dtype_of(torch.square, half) == torch.float32
    assert dtype_of(lambda x: x.cpu().sum().cuda(), half) == torch.bfloat16


def test_autocast_casts_a_weight_once_and_keeps_it_until_its_block_ends():
    def body(m, x):
        for _ in range(2):
            with torch.autocast("cuda", torch.float16):
                m.layer(x), m.layer(x)

    report = analyze(*call(body), device="cuda")
    assert report.by_operator("bytes")["to"] == (4 + 2) * (2 * 30 + 4 * 24)


def output_bytes(report):
    return report.modules[0].output_bytes


@without_gpu
def test_autocast_around_the_analysis_applies_although_torch_turned_it_off():
    model, x = call(lambda m, x: m.layer(x))
    for is_on in (True, False):
        with torch.autocast(device_type="cuda", dtype=torch.bfloat16, enabled=is_on):
            report = analyze(model, x)
        assert (output_bytes(report), report.memory.device) == ((2 * 20, "cuda") if is_on else (4 * 20, "cpu"))
        assert ["turned CUDA's autocast off" in note for note in report.notes] == [True] * is_on


@without_gpu
def test_autocast_whose_switch_cannot_be_read_is_named_in_a_note():
    block = torch.autocast("cuda")
    with block:
        [note] = analyze(*call(lambda m, x: m.layer(x))).notes
    assert "If it was meant to be on" in note


def test_autocast_as_a_decorator():
    @torch.autocast("cuda", torch.float16)
    def on(m, x):
        return m.layer(x)

    @torch.autocast("cuda", enabled=False)
    def off(m, x):
        return m.layer(x)

    @autocast()
    def old_form(m, x):
        return m.layer(x)

    @torch.autocast("cuda", enabled=USES_AUTOCAST)
    def by_name(m, x):
        return m.layer(x)

    reports = [analyze(*call(body), device="cuda") for body in (on, off, old_form, by_name)]
    assert [(output_bytes(report), report.notes) for report in reports] == [(size * 20, ()) for size in (2, 4, 2, 2)]


@without_gpu
@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_stored_block_that_torch_turned_off_is_named_in_a_note(device):
    model, x = call(lambda m, x: m.layer(in_block(m.block, x)))
    model.block = torch.autocast("cuda")
    [note] = analyze(model, x, device=device).notes
    assert "If it was meant to be on" in note


def test_a_factory_is_told_of_its_gpu_and_keeps_its_autocast():
    def body(m, x):
        with m.block:
            return m.layer(x)

    with building_without_gpu(available=True, gpu=AssumedGpu(capability=(7, 5))) as requests:
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        model, x = Net(body, layer=dense(6, 5)).to(torch.accelerator.current_accelerator()), torch.ones(4, 6)
        model.block = torch.autocast("cuda", torch.float16)
        assert (model.layer.weight.is_cuda, torch.cuda.get_device_capability()) == (True, (7, 5))
    assert (requests.asked, x.is_cpu, torch.ones(1).is_cpu) == (True, True, True)
    assert output_bytes(analyze(model, x)) == 2 * 20


def test_what_a_closure_holds_is_on_the_gpu_too():
    teacher, target = dense(5, 1000, device="meta").requires_grad_(False), torch.ones(4, 1000)
    model, x = call(lambda m, x: m.layer(x))
    report = analyze(model, x, backward=True, loss=lambda y: (teacher(y) - target.cuda()).sum(), device="cuda")
    assert report.memory.buffers == 4 * (5 * 1000 + 4 * 1000)


def test_a_weight_under_a_second_name_counts_once():
    model, x = call(lambda m, x: m.layer(x), "cpu")
    model.alias = model.layer.weight.data
    assert analyze(model, x).memory.buffers == 0


def test_an_activation_can_go_to_numpy():
    report = analyze(*call(lambda m, x: m.layer(x).detach().cpu().numpy(), "cpu"), device="cuda")
    assert (report.macs, report.memory.device) == (MACS, "cuda")


def test_the_cpus_autocast_does_nothing_on_cuda():
    with torch.autocast("cpu", torch.bfloat16):
        report = analyze(*call(lambda m, x: m.layer(x)), device="cuda")
        assert torch.is_autocast_enabled("cpu")
    assert output_bytes(report) == 4 * 20
    assert "has no effect" in report.notes[0]


@functools.cache
def remembered_capability():
    return torch.cuda.get_device_capability()


def process_state():
    owners = torch, torch.cuda, torch.cuda.Stream, torch.cuda.device, torch.autocast, torch.Tensor
    attributes = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    return attributes, torch.cuda.is_initialized(), torch.is_autocast_enabled("cuda"), torch.get_default_device()


@pytest.mark.parametrize("fails", [False, True])
def test_the_process_is_as_before(fails):
    def body(m, x):
        torch.autocast("cuda").__enter__()
        torch.set_default_device("cuda")
        remembered_capability()
        return m.layer(x.T if fails else x)

    before = process_state()
    try:
        analyze(*call(body), device="cuda")
    except AnalysisError:
        assert fails
    assert process_state() == before
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)
    assert remembered_capability.cache_info().currsize == 0


def test_other_threads_see_no_pretence():
    def body(m, x):
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.is_available()))
        thread.start()
        thread.join()

    seen = []
    analyze(*call(body), device="cuda")
    assert seen == [torch.cuda.is_available()]


@pytest.mark.parametrize("tuned", [False, True])
def test_a_triton_launch_is_unknown_until_it_has_a_handle(tuned):
    triton = pytest.importorskip("triton", "3.3" if tuned else None)  # before that, a tuner is made with a driver

    @triton.jit
    def double(source, target, count, BLOCK: triton.language.constexpr):
        pass

    configs = [triton.Config({"BLOCK": size}) for size in (8, 16)]
    kernel, block = (triton.autotune(configs, key=["count"])(double), {}) if tuned else (double, {"BLOCK": 8})

    def body(m, x):
        kernel[lambda meta: (triton.cdiv(24, meta["BLOCK"]),)](x, doubled := torch.empty_like(x), x.numel(), **block)
        return m.layer(doubled)

    report = analyze(*call(body))
    assert (report.unknown_ops, report.macs, report.memory.device) == ({"triton::double": 1}, MACS, "cuda")
    report = analyze(*call(body), handles={"triton::double": lambda op: Cost(flops=op.args["count"])})
    assert (report.unknown_ops, report.flops) == ({}, 2 * MACS + 24)
