"""Ways of putting a model together that counters are known to get wrong. Every input has 4 rows."""

import dataclasses
import functools
import types
import weakref

import pytest
import torch
from torch import nn, rand
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint

from analyzer import AnalysisError, FlopAnalyzer, analyze
from tests.nets import Net, dense, matrix, torchscript

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")
MODELS = {}
X = rand(4, 6)


def model(macs, *, jit=True, fx=True):
    """Enter a builder of ``(model, inputs[, kwargs])``. ``macs`` is by module; the flags say who must trace it."""

    def enter(build):
        MODELS[build.__name__] = build, macs, {"dispatch": True, "jit": jit, "fx": fx}
        return build

    return enter


@model({"": 2 * 4 * 6 * 6, "a": 2 * 4 * 6 * 6, "a.0": 2 * 4 * 6 * 6, "b": 0})
def shared_under_two_parents():
    layer = dense(6, 6)
    return Net(lambda m, x: m.b(m.a(x)), a=nn.Sequential(layer), b=nn.Sequential(layer)), X


@model({"": 3 * 4 * 6 * 6, "layer": 3 * 4 * 6 * 6})
def recursive():
    return Net(lambda m, x, depth=2: m(m.layer(x), depth - 1) if depth else m.layer(x), layer=dense(6, 6)), X


@model({"": 4 * 6 * 9, "a/b c": 4 * 6 * 9}, fx=False)
def odd_name_beside_a_none_child():
    net = Net(lambda m, x: m._modules["a/b c"](x))
    net.add_module("absent", None)
    net.add_module("a/b c", dense(6, 9))
    return net, X


@model({"": 4 * 6 * (9 + 2), "kept": 4 * 6 * 9, "dropped": 4 * 6 * 2, "idle": 0})
def dropped_result_and_idle_layer():
    return Net(lambda m, x: [m.dropped(x), m.kept(x)][1], kept=dense(6, 9), dropped=dense(6, 2), idle=dense(6, 3)), X


@model({"": 4 * 6 * 9, "layer": 4 * 6 * 9}, fx=False)
def forward_called_directly():
    return Net(lambda m, x: m.layer.forward(x), layer=dense(6, 9)), X


@model({"": 4 * 4 * 6 * 6, "layer": 4 * 4 * 6 * 6})
def layer_reached_through_closure_partial_method_and_weakref():
    layer = dense(6, 6)
    ways = [lambda x: layer(x), functools.partial(lambda inner, x: inner(x), layer), lambda x, inner=layer: inner(x)]
    return Net(
        lambda m, x: m.ref()(m.ways[2](m.ways[1](m.ways[0](x)))), layer=layer, ways=ways, ref=weakref.ref(layer)
    ), X


@model({"": 4 * 6 * 9 + 4 * 9 * 4, "0": 4 * 6 * 9 + 4 * 9 * 4})
def product_in_a_hook():
    net = nn.Sequential(dense(6, 9))
    net[0].register_forward_hook(lambda module, args, out: out @ out.T)
    return net, X


@model({"": 3 * 4 * 6 * 6})
def keyword_only_argument():
    def body(m, *, rows, times):
        return functools.reduce(lambda x, _: m.layer(x), range(times), rows)

    return Net(body, layer=dense(6, 6)), (), {"rows": X, "times": 3}


@dataclasses.dataclass(slots=True)
class Batch:
    rows: torch.Tensor
    source: str


@model({"": 4 * 6 * 9}, fx=False)
def any_object_in_and_out():
    net = Net(lambda m, given: types.SimpleNamespace(y=m.layer(given["batch"].rows), no=None), layer=dense(6, 9))
    return net, {"batch": Batch(X, "a.png"), "flags": {1, None}}


@model({"": 4 * 8 * 9}, jit=False)
def size_used_as_an_int():
    return Net(lambda m, x: m.layer(F.pad(x, (0, 2 ** x.shape[1].bit_length() - 6))), layer=dense(8, 9)), X


@model({"": 4 * 6 * 9})
def size_changed_by_augmented_assignment():
    def body(m, x):
        rows = half = x.shape[0]
        half //= 2
        return m.layer(x[:rows])

    return Net(body, layer=dense(6, 9)), X


@model({"": 4 * 6 * 9, "layer": 4 * 6 * 9}, jit=False, fx=False)
def caught_operator_error():
    def body(m, x):
        try:
            return x @ x
        except RuntimeError:
            return m.layer(x)

    return Net(body, layer=dense(6, 9)), X


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_forward_counts_once(reentrant):
    net = Net(lambda m, x: checkpoint(m.layer, x, use_reentrant=reentrant), layer=dense(6, 9))
    x = rand(4, 6, requires_grad=True)
    assert analyze(net, x).by_module()["layer"] == FlopAnalyzer(net, x).total("layer") == 4 * 6 * 9


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x @ weight


@model({"": 4 * 6 * 9 + 4 * 9 * 2, "after": 4 * 9 * 2})
def autograd_function():
    return Net(lambda m, x: m.after(Times.apply(x, m.w)), w=matrix(6, 9), after=dense(9, 2)), X


@torch.library.custom_op("model_tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


@model({"": 4 * 6 * 4}, fx=False)
def custom_operator_with_a_torch_body():
    return Net(lambda m, x: gram(x)), X


@model({"": 4 * 6 * 9 + 4 * 9 * 2, "0": 4 * 6 * 9, "0.0": 4 * 6 * 9, "0.1": 0}, jit=False, fx=False)
def scripted_child():
    return nn.Sequential(torchscript("script")(nn.Sequential(dense(6, 9), nn.ReLU())), dense(9, 2)), X


@model({"": 4 * 6 * 9, "0": 4 * 6 * 9}, jit=False, fx=False)
def traced_model():
    return torchscript("trace")(nn.Sequential(dense(6, 9), nn.ReLU()), X), X


def _square(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


@model({"": 4 * 6 * 4}, jit=False, fx=False)
def scripted_function():
    square = torchscript("script")(_square)
    return Net(lambda m, x: square(x)), X


@model({"": 4 * 6 * 9, "module": 4 * 6 * 9})
def data_parallel():
    return nn.DataParallel(dense(6, 9)), X


@model({"": 4 * 6 * 9, "0._orig_mod.layer": 4 * 6 * 9}, fx=False)
def compiled_child():
    return nn.Sequential(torch.compile(Net(lambda m, x: m.layer(x), layer=dense(6, 9)), backend="eager")), X


@model({"": 4 * 6 * 4}, jit=False, fx=False)
def compiled_function():
    square = torch.compile(_square, backend="eager", fullgraph=True)
    return Net(lambda m, x: square(x)), X


@model({"": 4 * 6 * 9, "0": 4 * 6 * 9}, fx=False)
def lazy():
    return nn.Sequential(nn.LazyLinear(9), nn.LazyBatchNorm1d()), X


@model({"": 4 * 6 * 9})
def parametrized():
    return parametrizations.weight_norm(dense(6, 9)), X


@model({"": 4 * 6 * 9}, fx=False)
def pruned():
    return prune.l1_unstructured(dense(6, 9), "weight", 0.5), X


@model({"": 4 * 6 * 9}, jit=False, fx=False)
def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 9)), {nn.Linear}), X


@model({"": 4 * 6 * 9 + 3 * 9}, jit=False, fx=False)
def sparse_operand_with_meta_weights():
    edges = torch.sparse_coo_tensor([[0, 1, 3], [1, 2, 0]], [1.0, 1.0, 1.0], (4, 4), check_invariants=True)
    return Net(lambda m, edges, x: torch.sparse.mm(edges, m.layer(x)), layer=dense(6, 9, device="meta")), (edges, X)


@model({"": 4 * 6 * 9}, jit=False, fx=False)
def jagged_batch():
    return nn.Sequential(dense(6, 9), nn.ReLU()), torch.nested.nested_tensor_from_jagged(X, torch.tensor([0, 1, 4]))


@model({"": (4 + 1) * 4 * 5 * (6 + 5) + 4 * 2 * 5 * 3}, jit=False, fx=False)
def packed_batch_with_meta_weights():
    def body(m, x, lengths):
        packed = rnn.pack_padded_sequence(m.drop(x), lengths, enforce_sorted=False)
        return m.head(rnn.pad_packed_sequence(m.lstm(packed)[0])[0])

    net = Net(body, drop=nn.Dropout(), lstm=nn.LSTM(6, 5), head=dense(5, 3)).to("meta")
    return net, (torch.empty(7, 2, 6, device="meta"), torch.tensor([1, 4]))


@model({"": 4 * 6 * 9, "layer": 4 * 6 * 9}, jit=False, fx=False)
def vmapped():
    return Net(lambda m, x: torch.vmap(m.layer)(x), layer=dense(6, 9)), X


@model({"": 4 * 6 * 9, "yes": 4 * 6 * 9, "no": 0}, jit=False, fx=False)
def cond():
    def body(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.yes(x).sum(), lambda x: m.no(x).sum(), (x,))

    return Net(body, yes=dense(6, 9), no=dense(6, 2)), X


@model({"": 2 * 3 * 5 * 7 * (16 + 16)}, jit=False, fx=False)
def flex_attention_with_a_block_mask():
    def body(m, q, k):
        return flex_attention(q, k, k, block_mask=create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 5, 7, "cpu"))

    return Net(body), (rand(2, 3, 5, 16), rand(2, 3, 7, 16))


@model({"": 4 * 6 * 9, "layer": 4 * 6 * 9})
def autocast_inside():
    def body(m, x):
        with torch.autocast("cpu"):
            return m.layer(x)

    return Net(body, layer=dense(6, 9)), X


@model({"": 4 * 6 * 9}, fx=False)
def inference_mode_inside():
    return Net(torch.inference_mode()(lambda m, x: x @ m.w.T), w=matrix(9, 6)), X


@model({"": 2 * 4 * 6 * 9, "layer": 2 * 4 * 6 * 9}, jit=False, fx=False)
def gradient_inside():
    @torch.enable_grad()
    def body(m, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(m.layer(x).square().sum(), x)

    return Net(body, layer=dense(6, 9)), X


@model({"": 2 * 4 * 6 * 9}, jit=False, fx=False)
def function_transform_inside():
    return Net(lambda m, x: torch.func.grad(lambda x: m.layer(x).square().sum())(x), layer=dense(6, 9)), X


@model({"": 4 * 6 * 3 + 4 * 6 * 9, "gate": 4 * 6 * 3, "experts": 4 * 6 * 9}, fx=False)
def routed_experts():
    def body(m, x):
        choice = m.gate(x).argmax(-1)
        return [expert(x[choice == index]) for index, expert in enumerate(m.experts)]

    return Net(body, gate=dense(6, 3), experts=nn.ModuleList(dense(6, 9) for _ in range(3))), X


@model({"": 4 * 2 * (4 * 8 * 8 + 2 * 8 * 10) + 2 * 4 * 4 * 2 * 8, "layers.0.linear1": 4 * 2 * 8 * 10}, fx=False)
def padded_batch_on_the_transformer_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 10, batch_first=True), 1)
    padding = torch.arange(4) >= torch.tensor([[4], [1]])
    return encoder.eval().requires_grad_(False), rand(2, 4, 8), {"src_key_padding_mask": padding}


@model({"": 0}, fx=False)
def empty_batch():
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Flatten(), dense(5 * 4 * 4, 2)).eval(), rand(
        0, 3, 6, 6
    )


@model({"": 2**22 * 2**21 * (2**21 + 1)}, jit=False)
def count_above_2_to_the_63():
    return dense(2**21, 2**21 + 1, device="meta"), torch.empty(2**22, 2**21, device="meta")


@model({"": 4 * 6 * 9, ".".join("0" * 200): 4 * 6 * 9}, fx=False)
def nested_200_deep():
    return functools.reduce(lambda inner, _: nn.Sequential(inner), range(200), dense(6, 9)), X


@pytest.mark.parametrize("tracer", ["dispatch", "jit", "fx"])
@pytest.mark.parametrize("name", MODELS)
def test_right_count_or_an_error(name, tracer):
    build, macs, must_trace = MODELS[name]
    try:
        report = analyze(*build(), tracer=tracer)
    except AnalysisError:
        if must_trace[tracer]:
            raise
        return
    if name in ("forward_called_directly", "gradient_inside") and tracer == "fx":  # export does not see the layer
        macs = {"": macs[""]}
    assert {module: report.total(module=module) for module in macs} == macs
    assert report.unknown_ops == {}
    assert report.tracer_used == tracer


@pytest.mark.parametrize("name", MODELS)
def test_flop_analyzer_falls_back_to_the_right_count(name):
    build, macs, _ = MODELS[name]
    net, inputs, *kwargs = build()
    analysis = FlopAnalyzer(net, inputs, kwargs=kwargs[0] if kwargs else None, convention="macs")
    assert {module: analysis.total(module) for module in macs} == macs


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"routed_experts", "cond", "caught_operator_error"}))
def test_stand_ins_suffice(name):
    notes = analyze(*MODELS[name][0]()).notes
    assert not [note for note in notes if "for real" in note or "depends on the data" in note]


@pytest.mark.parametrize("tracer", ["dispatch", "jit"])
def test_distributed_data_parallel(tracer, tmp_path):
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.FileStore(str(tmp_path / "s"), 1), rank=0, world_size=1)
    try:
        report = analyze(nn.parallel.DistributedDataParallel(dense(6, 9)), X, tracer=tracer)
    finally:
        distributed.destroy_process_group()
    assert report.by_module() == {"": 4 * 6 * 9, "module": 4 * 6 * 9}


@pytest.mark.parametrize("tracer", ["dispatch", "jit", "fx"])
def test_uncalled_means_never_entered(tracer):
    parts = {
        "same": nn.Identity(),
        "layers": nn.ModuleList([dense(6, 9), dense(6, 9)]),
        "idle": nn.Sequential(nn.ReLU()),
    }
    report = analyze(Net(lambda m, x: m.layers[0](m.same(x)), **parts), X, tracer=tracer)
    assert report.uncalled_modules == {"layers.1", "idle", "idle.0"}


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "shufflenet_v2_x0_5"])
def test_tracers_agree_module_by_module(name):
    import torchvision

    net, image = torchvision.models.get_model(name).eval(), rand(2, 3, 64, 48)
    first, *others = (analyze(net, image, tracer=tracer) for tracer in ("dispatch", "jit", "fx"))
    for report in others:
        for metric in ("macs", "flops", "fvcore", "thop", "activations", "params"):
            assert report.by_module(metric) == first.by_module(metric)
        assert report.by_operator("flops") == first.by_operator("flops")
