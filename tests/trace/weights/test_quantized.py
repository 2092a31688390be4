"""A model has the same parameters and MACs however torch.ao, bitsandbytes or torchao store its weights."""

import copy

import pytest
import torch
from torch import nn

from analyzer import analyze, parameter_count, profile
from tests.nets import Net, torchscript

pytestmark = pytest.mark.filterwarnings("ignore")


def params_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.fixture
def ao():
    return pytest.importorskip("torch.ao.quantization")


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


DYNAMIC = {
    "linear": lambda: nn.Linear(12, 20),
    "linear_without_bias": lambda: nn.Linear(12, 20, bias=False),
    "lstm": lambda: nn.LSTM(12, 20, num_layers=2, bidirectional=True),
    "gru": lambda: nn.GRU(12, 20),
    "lstm_cell": lambda: nn.LSTMCell(12, 20),
    "gru_cell": lambda: nn.GRUCell(12, 20),
}


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_quantization(ao, name, dtype):
    model, x = nn.Sequential(DYNAMIC[name]()).eval(), torch.rand(3, 12)
    quantized = ao.quantize_dynamic(model, dtype=dtype)
    assert not params_of(quantized)
    x = x if "cell" in name else x[:, None]
    report = analyze(quantized, x)
    assert (report.params, report.trainable_params, report.unknown_ops) == (params_of(model), 0, {})
    assert (report.mode, report.notes) == ("eval", ())
    assert report.total("params", module="0") == parameter_count(quantized)["0"] == params_of(model)
    assert report.macs == 3 * sum(weight.numel() for weight in model.parameters() if weight.dim() == 2)


@pytest.mark.parametrize("qconfig", ["float_qparams_weight_only_qconfig", "float_qparams_weight_only_qconfig_4bit"])
def test_a_quantized_embedding(ao, qconfig):
    model = nn.Sequential(nn.Embedding(50, 16)).eval()
    model[0].qconfig = getattr(ao, qconfig)
    assert analyze(ao.convert(ao.prepare(model)), torch.tensor([3, 4])).params == 50 * 16


def statically_quantized(ao, model, x, how, qconfig=None):
    if how == "fx":
        fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
        prepared = fx.prepare_fx(model, ao.get_default_qconfig_mapping(), (x,))
        prepared(x)
        return fx.convert_fx(prepared)
    wrapped = nn.Sequential(ao.QuantStub(), model, ao.DeQuantStub()).eval()
    wrapped.qconfig = qconfig or ao.get_default_qconfig()
    prepared = ao.prepare(wrapped)
    prepared(x)
    converted = ao.convert(prepared)
    if how == "eager":
        return converted
    scripted = torchscript("trace")(converted, x) if how == "traced" else torchscript("script")(converted)
    return torchscript("freeze")(scripted) if how == "frozen" else scripted


@pytest.mark.parametrize("how", ["eager", "fx", "scripted", "traced", "frozen"])
def test_static_quantization(ao, how):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 4 * 5, 7)).eval(), torch.rand(2, 3, 6, 7)
    report = analyze(statically_quantized(ao, model, x, how), x)
    assert (report.params, report.unknown_ops) == (8 * 27 + 8 + 160 * 7 + 7, {})
    assert report.macs == 2 * (160 * 27 + 160 * 7)
    assert report.mode == ("exported" if how == "frozen" else "eval")
    assert report.memory.params == 8 * 27 + 160 * 7 + 4 * (8 + 7)


def test_a_quantized_prelu(ao):
    x = torch.rand(2, 8)
    assert analyze(statically_quantized(ao, nn.PReLU(8), x, "eager", ao.default_qconfig), x).params == 8


def test_a_quantized_layer_used_twice_counts_once(ao):
    layer = ao.quantize_dynamic(nn.Sequential(nn.Linear(12, 12)))[0]
    report = analyze(nn.Sequential(layer, layer), torch.rand(3, 12))
    assert (report.params, report.macs) == (12 * 12 + 12, 2 * 3 * 12 * 12)


def test_a_profile_has_the_parameters_of_quantized_layers(ao):
    model = ao.quantize_dynamic(nn.Sequential(nn.Linear(12, 20)))
    result = profile(model, torch.rand(3, 12), repeats=1, peak_flops=1e11, bandwidth=1e10)
    assert result.report.params == sum(module.params for module in result.timings.modules) == 12 * 20 + 20


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_four_bits(bnb, device, rows, storage):
    with torch.device(device):
        layer = bnb.nn.Linear4bit(128, 192, quant_type="nf4", quant_storage=storage, compress_statistics=False)
    model = nn.Sequential(layer).to(device).eval()
    report = analyze(model, torch.rand(rows, 128))
    assert (report.params, report.macs, report.unknown_ops) == (128 * 192 + 192, rows * 128 * 192, {})
    assert parameter_count(model)[""] == report.params
    assert (report.memory.params, report.notes) == (128 * 192 // 2 + 4 * 192, ())
    assert report.memory.buffers >= 4 * 128 * 192 // 64  # a scale for each block


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_eight_bits(bnb, device, threshold):
    with torch.device(device):
        layer = bnb.nn.Linear8bitLt(128, 192, has_fp16_weights=False, threshold=threshold)
    report = analyze(nn.Sequential(layer).to(device).eval(), torch.rand(6, 128))
    assert (report.params, report.macs, report.unknown_ops) == (128 * 192 + 192, 6 * 128 * 192, {})
    assert report.memory.params == 128 * 192 + 4 * 192


def test_a_four_bit_layer_is_left_as_it_was(bnb):
    model, x = nn.Sequential(bnb.nn.Linear4bit(128, 192)).to("cpu").eval(), torch.rand(2, 128)
    untouched = copy.deepcopy(model)
    analyze(model, x)
    profile(model, x, repeats=1, peak_flops=1e11, bandwidth=1e10)
    assert torch.equal(model[0].weight, untouched[0].weight)
    assert torch.equal(model(x), untouched(x))


def test_real_weights_can_be_quantized_after_an_analysis_on_meta(bnb, monkeypatch):
    monkeypatch.setattr(bnb.functional, "name2qmap", {})  # as in a new process
    analyze(bnb.nn.Linear4bit(128, 192, device="meta"), torch.rand(2, 128))
    assert bnb.nn.Linear4bit(128, 192).to("cpu").weight.numel() == 128 * 192 // 2


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_qlora_step(bnb, device):
    peft = pytest.importorskip("peft")
    rows, width, hidden, rank = 6, 128, 192, 4
    with torch.device(device):
        up, down = bnb.nn.Linear4bit(width, hidden, bias=False), bnb.nn.Linear4bit(hidden, width, bias=False)
        base = Net(lambda m, x: m.down(m.up(x)), up=up, down=down).to(device)
        base.is_loaded_in_4bit = True
        model = peft.get_peft_model(base, peft.LoraConfig(r=rank, target_modules=["up", "down"]))
    report = analyze(model, torch.rand(rows, width), backward=True, optimizer="adamw")
    frozen, adapter = width * hidden, rank * (width + hidden)
    assert (report.params, report.trainable_params, report.unknown_ops) == (2 * (frozen + adapter), 2 * adapter, {})
    # The model's input needs no gradient, so the first frozen layer and the first adapter's A make none for it.
    backward = frozen + 2 * 2 * adapter - rank * width
    assert report.by_phase() == {"forward": rows * 2 * (frozen + adapter), "backward": rows * backward}
    assert report.memory.params == 2 * (frozen // 2 + 4 * adapter)
    assert report.memory.optimizer == 2 * 4 * 2 * adapter


def test_dora_on_four_bits(bnb):
    peft = pytest.importorskip("peft")
    base = Net(lambda m, x: m.up(x), up=bnb.nn.Linear4bit(128, 192, bias=False)).to("cpu")
    base.is_loaded_in_4bit = True
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["up"], use_dora=True))
    report = analyze(model, torch.rand(6, 128))
    assert report.params == 128 * 192 + 4 * (128 + 192) + 192
    assert report.memory.buffers < 128 * 192 // 2
    assert not any("params leaves out" in note for note in report.notes)


@pytest.mark.parametrize("recipe", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_torchao_weights(recipe, device):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 96, device=device)).eval()
    quantization.quantize_(model, getattr(quantization, recipe)())
    report = analyze(model, torch.rand(5, 64))
    assert (report.params, report.macs, report.unknown_ops) == (64 * 96 + 96, 5 * 64 * 96, {})
    assert 64 * 96 + 4 * 96 < report.memory.params < 1.5 * 64 * 96
    assert report.total("bytes") == report.memory.params + 4 * 5 * (64 + 96)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_torchao_operators(device):
    primitives = pytest.importorskip("torchao.quantization.quant_primitives")
    if not hasattr(torch.ops.torchao, "quantize_affine"):
        pytest.skip("this torchao has no such operators, and the pieces of its functions are counted")

    def forward(m, x):
        codes = primitives.quantize_affine(m.weight, (1, 64), m.scale, m.zero, torch.int8)
        return x @ primitives.dequantize_affine(codes, (1, 64), m.scale, m.zero, torch.int8).T

    with torch.device(device):
        model = Net(forward, weight=nn.Parameter(torch.rand(96, 64)), scale=torch.ones(96), zero=torch.zeros(96))
    report = analyze(model, torch.rand(5, 64))
    assert (report.macs, report.flops, report.unknown_ops) == (5 * 64 * 96, 2 * 5 * 64 * 96, {})


def test_an_int4_product_needs_no_values():
    def forward(m, x):
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(m.codes, 1)
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, 32, m.scales)

    codes, scales = torch.ones(96, 64, dtype=torch.int32, device="meta"), torch.ones(2, 96, 2, device="meta")
    report = analyze(Net(forward, codes=codes, scales=scales), torch.rand(5, 64))
    assert (report.macs, report.unknown_ops, report.modules[0].output_shapes) == (5 * 64 * 96, {}, ((5, 96),))
