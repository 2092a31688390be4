"""Ways in which stand-ins could change what a model does, or outlive their analysis. One layer is 256 MACs."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F

from analyzer import AnalysisError, analyze
from tests.nets import Net, dense

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.rand(4, 8)


def net(body, device="cpu", **parts):
    return Net(body, a=dense(8, 8, device=device), **parts)


def macs(body, x=X, **parts):
    return analyze(net(body, **parts), x).macs


def test_lru_cache_is_not_poisoned():
    table = functools.lru_cache(lambda n: torch.arange(n)[:, None].float())
    model = net(lambda s, x: s.a(x + table(4)))
    analyze(model, X)
    assert model(X).shape == (4, 8)


def test_class_level_cache_is_not_poisoned():
    class Cached(Net):
        cache = {}

    def body(s, x):
        if 4 not in s.cache:
            s.cache[4] = torch.ones(4, 8)
        return s.a(x + s.cache[4])

    model = Cached(body, a=dense(8, 8))
    analyze(model, X)
    assert model(X).shape == (4, 8)


def test_parametrize_cache_is_not_poisoned():
    model = nn.utils.parametrizations.weight_norm(dense(8, 8))
    with nn.utils.parametrize.cached():
        analyze(model, X)
        assert model(X).shape == (4, 8)


def test_cache_object_with_a_finalizer_does_not_grow():
    class Cache:
        def __init__(self):
            self.keys = []

        def __del__(self):
            pass

    cache, model = Cache(), net(lambda s, x, c: (c.keys.append(x), s.a(torch.cat(c.keys))))
    assert [analyze(model, (X, cache)).macs for _ in range(2)] == [256, 256]


def test_real_run_leaves_an_outside_module_alone():
    teacher = nn.BatchNorm1d(8)
    globals()["TEACHER"] = teacher
    analyze(net(lambda s, x: (s.a(x).sum().item(), globals()["TEACHER"](x))), X)
    assert teacher.num_batches_tracked == 0 and not teacher.running_mean.any()


def test_a_global_generator_is_restored():
    generator = globals()["GENERATOR"] = torch.Generator().manual_seed(1)
    before = generator.get_state()
    analyze(net(lambda s, x: torch.rand((), generator=globals()["GENERATOR"]).item()), X)
    assert torch.equal(generator.get_state(), before)


class Rotated(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(args[0] @ args[1], args[1]) if func is F.linear else func(*args, **(kwargs or {}))


class Tagged(nn.Parameter):
    pass


class Marked(torch.Tensor):
    pass


def test_parameter_subclass_with_a_torch_function():
    assert macs(lambda s, x: F.linear(x, s.p), p=Rotated(torch.rand(8, 8))) == 512


def test_parameter_subclass_keeps_its_class():
    assert macs(lambda s, x: s.a(x) if isinstance(s.p, Tagged) else x, p=Tagged(torch.rand(8, 8))) == 256


def test_parameter_subclass_keeps_its_attributes():
    p = Tagged(torch.rand(8, 8))
    p.rotation = torch.rand(8, 8)
    assert macs(lambda s, x: x @ s.p.rotation if hasattr(s.p, "rotation") else x, p=p) == 256


def test_exact_type_check():
    assert macs(lambda s, x: s.a(x) if type(x) is torch.Tensor else x) == 256


def test_gradient_guarded_by_requires_grad():
    def body(s, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            y = s.a(x)
            return torch.autograd.grad(y.sum(), x)[0] if y.requires_grad else y

    assert macs(body) == 512


def test_a_caught_stand_in_error_does_not_change_the_path():
    def body(s, x):
        y = s.a(x)
        try:
            y.untyped_storage().data_ptr()
        except RuntimeError:
            return y
        return s.a(y)

    assert macs(body) == 512


def test_deep_copy_of_a_child_runs_itself():
    def body(s, x):
        head = copy.deepcopy(s.stack)
        del head[1]
        return head(x)

    assert macs(body, stack=nn.Sequential(dense(8, 8), dense(8, 8))) == 256


def test_running_statistics_are_not_stale():
    def body(s, x):
        s.norm(s.a(x) + 5)
        return s.a(x) if s.norm.running_mean.abs().sum() > 0 else x

    assert macs(body, norm=nn.BatchNorm1d(8)) == 512


def test_numpy_array_changed_after_it_was_cloned():
    def body(s, x):
        array = np.array([1])
        rows = torch.from_numpy(array).clone()
        array[0] = 3
        return s.a(x[: int(rows)])

    assert macs(body) == 64


def test_numpy_function_on_the_input_is_unknown():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(x.numpy() @ np.ones((8, 8), "f"))

    assert analyze(net(lambda s, x: s.a(Product.apply(x))), X).unknown_ops == {"prim::PythonOp.Product": 1}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_jagged_attention_after_a_projection(device):
    def body(s, x):
        q = s.b(x).unflatten(-1, (2, 8)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q)

    x = torch.nested.nested_tensor([torch.rand(3, 16), torch.rand(5, 16)], layout=torch.jagged)
    assert analyze(Net(body, b=dense(16, 16, device=device)), x).macs == 8 * 256 + 2 * 16 * (9 + 25)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_static_quantization_needs_no_real_run(device):
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(2, 2, 1), quantization.DeQuantStub())
    model.qconfig, x = quantization.get_default_qconfig(), torch.rand(4, 2, 2, 2)
    model = quantization.prepare(model)
    model(x)
    report = analyze(quantization.convert(model.eval()), x.to(device))
    assert report.macs == 64 and not any("autograd" in note or "for real" in note for note in report.notes)


def test_children_of_a_leaf_in_a_symbolic_trace():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8))
    assert analyze(torch.fx.symbolic_trace(model), torch.rand(4, 1, 8)).by_module()["0.linear1"] == 256


def branching():
    return Net(
        lambda s, x: s.c(x), c=net(lambda s, x: torch.cond(x.sum() > 0, lambda x: s.a(x), lambda x: x * 2, (x,)))
    )


def test_fx_exports_a_module_called_inside_cond():
    assert analyze(branching(), X, tracer="fx").macs == 256


def test_exported_cond_keeps_its_modules():
    assert analyze(torch.export.export(branching(), (X,), strict=False), X).by_module()["c.a"] == 256


ON_META = {
    "normal": lambda y: torch.distributions.Normal(y, 1.0, validate_args=True).rsample(),
    "categorical": lambda y: torch.distributions.Categorical(logits=y, validate_args=True).sample(),
    "fake_quantize": lambda y: torch.fake_quantize_per_tensor_affine(y, 0.1, 0, 0, 255),
    "ctc": lambda y: F.ctc_loss(y[:, None], torch.tensor([[1, 2]]), torch.tensor([4]), torch.tensor([2])),
    "as_subclass": lambda y: y.as_subclass(Marked),
}


@pytest.mark.parametrize("name", ON_META)
def test_shapes_suffice_on_meta(name):
    assert analyze(net(lambda s, x: ON_META[name](s.a(x)), "meta"), X).macs == 256


def test_sparse_matrix_from_known_indices_on_meta():
    def body(s, x):
        y = s.a(x)
        return torch.sparse.mm(torch.sparse_coo_tensor(torch.tensor([[0, 1, 2], [1, 2, 3]]), y[0, :3], (4, 4)), y)

    assert analyze(net(body, "meta"), X).macs == 256 + 3 * 8


def test_cumulative_batch_norm_on_meta():
    assert analyze(nn.Sequential(dense(8, 8), nn.BatchNorm1d(8, momentum=None)).to("meta"), X).macs == 256


def test_registered_formula_without_a_fake_kernel_on_meta():
    from torch.utils.flop_counter import register_flop_formula

    @torch.library.custom_op("hazard_tests::product", mutates_args=())
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    register_flop_formula(torch.ops.hazard_tests.product)(lambda a, b, out_shape=None: 1000)
    assert analyze(net(lambda s, x: product(x, s.a.weight), "meta"), X).macs == 500


def test_jagged_tensor_made_in_forward():
    assert macs(lambda s, x: s.a(torch.nested.nested_tensor_from_jagged(s.a(x), torch.tensor([0, 1, 4])))) == 512
    assert torch.nested.nested_tensor_from_jagged(X, torch.tensor([0, 1, 4])).values().equal(X)


def test_jagged_input_on_meta_is_refused():
    jagged = torch.nested.nested_tensor_from_jagged(X.to("meta"), torch.tensor([0, 3, 4], device="meta"))
    with pytest.raises(AnalysisError, match="does not say what it stores"):
        analyze(dense(8, 8), jagged)


def test_iterators_are_copied_or_refused():
    model = net(lambda s, batches: [s.a(x).sum().item() for x in batches])
    assert analyze(model, iter([X] * 3)).macs == 768
    with pytest.raises(AnalysisError, match="would use up"):
        analyze(model, (x for x in [X]))


def test_what_a_meta_model_might_tell_apart_is_noted():
    assert "class Marked" in analyze(dense(8, 8, device="meta"), X.as_subclass(Marked)).notes[0]
    assert "exact type" in analyze(net(lambda s, x: s.a(x) if type(x) is torch.Tensor else x, "meta"), X).notes[0]


def test_a_stand_in_kept_by_a_hook_says_what_it_is():
    model, kept = dense(8, 8), []
    model.register_forward_hook(lambda module, args, output: kept.append(output))
    analyze(model, X)
    with pytest.raises(AnalysisError, match="kept it from an analysis"):
        kept[0] + 1


def test_jit_notes_that_a_count_depends_on_the_data():
    assert "depends on the data" in analyze(net(lambda s, x: x[s.a(x)[:, 0] > 0]), X, tracer="jit").notes[0]
