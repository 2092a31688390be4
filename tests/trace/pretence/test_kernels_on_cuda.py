"""The kernels that ``detail`` lists for CUDA, beside the operators that torch runs on a GPU or on the mock one."""

import copy
from unittest.mock import ANY

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from analyzer.trace import AssumedGpu, Job, trace
from analyzer.trace.tensors import tensors_in
from tests.mock_gpu import needs_modelled_torch
from tests.nets import Net

pytestmark = pytest.mark.filterwarnings("ignore")
LAST = torch.channels_last
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def convnet():
    def body(m, x):
        x = m.stem(x)
        x = torch.cat([m.depthwise(x), F.interpolate(F.max_pool2d(x, 2), scale_factor=2)], 1)
        x = m.norm(m.group(x).permute(0, 2, 3, 1)).roll(1, 1)
        return m.head(F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1).flatten(1))

    stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish())
    head = nn.Sequential(nn.Dropout(), nn.Linear(16, 5))
    model = Net(body, stem=stem, depthwise=depthwise, group=nn.GroupNorm(2, 16), norm=nn.LayerNorm(16), head=head)
    return model, torch.ones(2, 3, 6, 10)


def channels_last():
    model, x = convnet()
    return model.to(memory_format=LAST), x.contiguous(memory_format=LAST)


def volume():
    x = torch.ones(2, 3, 4, 6, 8).contiguous(memory_format=torch.channels_last_3d)
    return nn.Sequential(nn.Conv3d(3, 4, 3), nn.GELU(), nn.ConvTranspose3d(4, 2, 2), nn.SiLU()), x


def decoder(masked=False, width=16, checkpointed=False):
    def block(m, x):
        query, key, value = m.qkv(m.norm(x)).unflatten(2, (6, width)).transpose(1, 2).chunk(3, 1)
        mask = torch.ones(9, 9, dtype=torch.bool, device=x.device).tril() if masked else None
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=not masked)
        return x + F.dropout(m.out(mixed.transpose(1, 2).flatten(2)), 0.1, m.training).to(x.dtype).to(x.device)

    def body(m, ids):
        x = m.embed(ids)
        x = checkpoint(block, m, x, use_reentrant=False) if checkpointed else block(m, x)
        return F.cross_entropy((x @ m.embed.weight.T).flatten(0, 1), ids.flatten()) + x.softmax(-1, dtype=torch.float32)

    layers = {"qkv": nn.Linear(24, 6 * width), "out": nn.Linear(2 * width, 24, bias=False)}
    return Net(body, embed=nn.Embedding(11, 24), norm=nn.RMSNorm(24), **layers), torch.ones(2, 9, dtype=torch.int64)


def cells():
    def body(m, x):
        return m.gru(m.lstm(x)[0].float())

    return Net(body, lstm=nn.LSTMCell(5, 7), gru=nn.GRUCell(7, 3)), torch.ones(4, 5)


MODELS = {
    "convnet": convnet,
    "convnet, channels last": channels_last,
    "volume, channels last": volume,
    "decoder": decoder,
    "decoder, masked": lambda: decoder(masked=True),
    "decoder, checkpoint": lambda: decoder(checkpointed=True),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 24), torch.ones(9, 3, 16)),
    "cells": cells,
}


def traced(model, *inputs, detail=True, kwargs=None, **options):
    return trace(Job(model, inputs, kwargs or {}, detail=detail, device="cuda", **options))


def kernels_of(graph):
    return [kernel for node in graph.lifetimes.nodes for kernel in node.kernels]


def names_of(graph):
    return [kernel.op.name.removeprefix("aten::") for kernel in kernels_of(graph)]


def summary(name, inputs, outputs):
    """The main operand and result: torch's variants of one kernel differ in the others. None for an allocation."""
    name = name.removeprefix("aten::").replace("cudnn_batch", "native_batch").rstrip("_")
    if "batch_norm_backward" in name:  # cuDNN's takes the input first, and torch's the gradient
        inputs = []
    ends = [
        (tuple(shape), [s for n, s in zip(shape, steps) if n > 1], str(t))
        for shape, steps, t in (*inputs[:1], *outputs[:1])
    ]
    return None if "empty" in name else (name, ends)


def listed(graph):
    def layouts(side):
        return [(x.spec.shape, x.strides, f"torch.{x.spec.dtype}") for x in side]

    found = (summary(op.name, layouts(given), layouts(made)) for op, given, made in kernels_of(graph))
    return list(filter(None, found))


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        is_new = {x.untyped_storage() for x in made} - {x.untyped_storage() for x in given}
        if is_new or (func._schema.is_mutable and torch.Tag.inplace_view not in func.tags):
            layouts = ([(x.shape, x.stride(), x.dtype) for x in side] for side in (given, made))
            self.found += filter(None, [summary(func._schema.name, *layouts)])
        return result


@pytest.mark.gpu
@needs_modelled_torch
@pytest.mark.parametrize("autocast", [None, torch.float16])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_and_their_layouts_are_torchs(name, trains, autocast):
    model, x = MODELS[name]()
    model, gpu = model.train(trains), AssumedGpu.like(torch.device("cuda"))
    with sdpa_kernel(WITHOUT_CUDNN):
        graph = traced(model, x, backward=trains, loss=lambda y: y.square().mean(), autocast=autocast, gpu=gpu)
        model, x = model.cuda(), x.cuda()
        with Kernels() as real, torch.set_grad_enabled(trains):
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                result = model(x).square().mean() if trains else model(x)
            if trains:
                result.backward()
    assert listed(graph) == real.found


FAST_PATHS = {
    "fused": {"need_weights": False},
    "with weights": {},
    "masked": {"need_weights": False, "attn_mask": torch.zeros(9, 9, dtype=torch.bool)},
}


@pytest.mark.gpu
@needs_modelled_torch
@pytest.mark.parametrize("name", FAST_PATHS)
def test_the_fast_path_has_torchs_products_and_softmax(name):
    """A dispatch mode sees the fast path whole, but the profiler sees inside it."""
    layer, x, kwargs = nn.MultiheadAttention(32, 2, batch_first=True).eval(), torch.ones(3, 9, 32), FAST_PATHS[name]
    ours = names_of(traced(layer, x, x, x, kwargs=kwargs))
    layer, x, kwargs = layer.cuda(), x.cuda(), {k: v.cuda() if torch.is_tensor(v) else v for k, v in kwargs.items()}
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        layer(x, x, x, **kwargs)
    real = [event.name.removeprefix("aten::") for event in profile.function_events]
    main = {"mm", "addmm", "bmm", "_softmax", "_masked_softmax", "_scaled_dot_product_efficient_attention", "sum"}
    assert [name for name in ours if name in main] == [name for name in real if name in main]
    assert ours.count("clone") == real.count("clone") + real.count("_transform_bias_rescale_qkv")


def test_an_encoder_layers_fast_path_has_no_copies_and_no_kernel_for_its_activation():
    graph = traced(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval(), torch.ones(3, 9, 16))
    attention, rest = ["addmm", "_scaled_dot_product_efficient_attention", "addmm"], ["add", "native_layer_norm"]
    assert names_of(graph) == [*attention, *rest, "addmm", "addmm", *rest]
    widen, narrow = kernels_of(graph)[5:7]
    assert narrow.inputs[1].storage == widen.outputs[0].storage


def test_padded_heads_are_copied_and_a_recurrent_layer_is_one_call():
    model, ids = decoder(width=12)
    graph = traced(model.eval().half(), ids)
    [node] = [node for node in graph.lifetimes.nodes if "attention" in node.op.name]
    assert [kernel.op.name[6:] for kernel in node.kernels] == [
        *["constant_pad_nd"] * 3,
        "_scaled_dot_product_flash_attention",
    ]
    assert node.kernels[-1].inputs[0].spec.shape == (2, 2, 9, 16)
    assert names_of(traced(nn.LSTM(5, 7, 2), torch.ones(30, 4, 5))) == ["zeros", "zeros", "lstm"]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_detail_changes_no_figure_and_the_dataflow_is_whole(name, trains):
    model, x = MODELS[name]()
    options = {"backward": trains, "loss": torch.sum, "autocast": torch.bfloat16}
    plain, graph = (traced(model.train(trains), x, detail=detail, **options) for detail in (False, True))
    assert [node[:5] for node in plain.lifetimes.nodes] == [node[:5] for node in graph.lifetimes.nodes]
    assert (plain.lifetimes.events, plain.notes) == (graph.lifetimes.events, graph.notes)
    sizes, written = {event.storage: event.nbytes for event in graph.lifetimes.events if event.nbytes > 0}, set()
    for _, given, made in kernels_of(graph):
        assert {x.storage for x in given if x.storage >= 0} <= written
        assert all(x.spec.nbytes <= sizes[x.storage] for x in made if x.storage >= 0)
        written.update(x.storage for x in made)


def test_a_temporary_has_the_storage_of_its_events():
    graph = traced(Net(lambda m, x: x.transpose(0, 1) @ x.transpose(0, 1).mT), torch.ones(3, 5, 7, 2))
    assert names_of(graph) == ["clone", "clone", "bmm"]
    begun = [(event.storage, event.nbytes) for event in graph.lifetimes.events if event.nbytes > 0]
    assert [(k.outputs[0].storage, k.outputs[0].spec.nbytes) for k in kernels_of(graph)] == begun


def test_equal_calls_share_their_ops():
    layer = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    ops = [kernel.op for kernel in kernels_of(traced(nn.Sequential(layer, copy.deepcopy(layer)), torch.ones(2, 3, 8)))]
    assert len(ops) == 4 and ops[0] is ops[2] and ops[1] is ops[3]


def test_transfers_are_kernels_and_what_runs_nothing_is_none():
    def body(m, ids):
        ids.tolist()
        scale = torch.tensor([2], device=ids.device) * ids.max().item()
        torch.tensor([], device=ids.device)
        scale[:] = 3
        return F.dropout(scale.to("cuda", torch.int64).contiguous(), training=False).cpu()

    kernels = kernels_of(traced(Net(body), torch.ones(4, dtype=torch.int64)))
    assert [(op.name[6:], given[-1].device, *[x.device for x in made]) for op, given, made in kernels] == [
        ("_to_copy", "cuda:0", "cpu"),
        ("_to_copy", "cpu", "cuda:0"),
        ("max", "cuda:0", "cuda:0"),
        ("_local_scalar_dense", "cuda:0"),
        ("mul", "cuda:0", "cuda:0"),
        ("fill_", ANY, "cuda:0"),  # the value is a tensor on the host, or in a newer torch a number
        ("_to_copy", "cuda:0", "cpu"),
    ]


def test_a_custom_operator_is_its_own_kernel_unless_its_body_shows_its_work():
    @torch.library.custom_op("listed_kernels::hidden", mutates_args=())
    def hidden(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    @torch.library.custom_op("listed_kernels::shown", mutates_args=())
    def shown(x: torch.Tensor) -> torch.Tensor:
        return x @ x.T

    first, second = kernels_of(traced(Net(lambda m, x: shown(hidden(x))), torch.ones(3, 5)))
    assert (first.op.name, second.op.name) == ("listed_kernels::hidden", "aten::mm")
    assert first.outputs[0].storage == second.inputs[0].storage >= 0


def test_a_module_with_a_handle_keeps_its_kernels():
    model = nn.Sequential(nn.Sequential(nn.Linear(5, 7), nn.ReLU()))
    [node] = traced(model, torch.ones(3, 5), module_handles={nn.Linear: lambda op: 1}).lifetimes.nodes[:1]
    assert (node.op.name, [kernel.op.name for kernel in node.kernels]) == ("module::Linear", ["aten::addmm"])


def test_a_size_that_depends_on_values_has_its_kernel():
    graph = traced(Net(lambda m, ids: ids.nonzero().neg()), torch.tensor([1, 0, 1]))
    found, negated = kernels_of(graph)
    assert (found.op.name, found.outputs[0].spec.shape) == ("aten::nonzero", (2, 1))
    assert found.outputs[0].storage == negated.inputs[0].storage
