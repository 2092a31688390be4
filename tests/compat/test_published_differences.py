"""What docs/migrating.md says of thop, ptflops and torchinfo, measured again."""

import functools
import importlib.metadata
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from analyzer import analyze, ptflops, thop
from tests.nets import Net

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text(encoding="utf-8")


def rows_under(column):
    """The cells of the table that has this column, without the last, which gives the reason."""
    [body] = re.findall(rf"^\| Model .*\| `{column}` \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.M)
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-2]] for line in body.splitlines()]
    return [(*row[:-2], *(int(cell.replace(",", "")) for cell in row[-2:])) for row in rows]


def as_on_the_page(module, distribution):
    """The library, if it and torch are the releases that the page names."""
    library = pytest.importorskip(module)
    for name in (distribution, "torch"):
        try:
            version = importlib.metadata.version(name).partition("+")[0]
        except importlib.metadata.PackageNotFoundError:  # the original thop has the same module name
            pytest.skip(f"{name} is not installed")
        if f"{name} {version}" not in PAGE:
            pytest.skip(f"the page is not about {name} {version}")
    return library


def build(name):
    """On the CPU, since ptflops counts otherwise on meta. The weights are zeros, which spares their initialisation."""
    if name.startswith("nn."):
        return eval(name, {"nn": nn}).eval()
    if name == "gpt2":
        transformers = pytest.importorskip("transformers")
        make = functools.partial(transformers.GPT2LMHeadModel, transformers.GPT2Config())
    else:
        make = getattr(pytest.importorskip("torchvision.models"), name)
    with torch.device("meta"):
        model = make().eval()
    model.to_empty(device="cpu")
    for tensor in model.state_dict().values():
        tensor.zero_()
    return model


def input_of(text):
    return torch.ones(*map(int, re.findall(r"\d+", text)), dtype=torch.long if "tokens" in text else None)


def by_ptflops(library, model, x, backend="pytorch"):
    return library.get_model_complexity_info(model, (1,), False, False, lambda _: x, backend=backend)[0]


@pytest.mark.parametrize(("name", "shape", "theirs", "ours"), rows_under("thop"))
def test_thop(name, shape, theirs, ours):
    model, x = build(name), input_of(shape)
    assert thop.profile(model, (x,))[0] == ours
    assert as_on_the_page("thop", "ultralytics-thop").profile(model, (x,), verbose=False)[0] == theirs


def test_batch_norm_is_all_of_the_difference_on_resnet50():
    model, elements = build("resnet50").to("meta"), []
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.register_forward_hook(lambda module, inputs, output: elements.append(output.numel()))
    model(torch.ones(1, 3, 224, 224, device="meta"))
    [(theirs, ours)] = [row[-2:] for row in rows_under("thop") if row[0] == "resnet50"]
    assert theirs - ours == (4 - 2) * sum(elements)
    assert f"{sum(elements):,} elements" in PAGE


@pytest.mark.parametrize(("name", "shape", "backend", "theirs", "ours"), rows_under("ptflops"))
def test_ptflops(name, shape, backend, theirs, ours):
    model, x = build(name), input_of(shape)
    assert by_ptflops(ptflops, model, x, backend) == ours
    assert by_ptflops(as_on_the_page("ptflops", "ptflops"), model, x, backend) == theirs


@pytest.mark.parametrize(("name", "shape", "theirs", "ours"), rows_under("total_mult_adds"))
def test_torchinfo(name, shape, theirs, ours):
    model, x = build(name), input_of(shape)
    report = analyze(model, x)
    assert report.macs == ours
    summary = as_on_the_page("torchinfo", "torchinfo").summary(model, input_data=x, verbose=0)
    assert summary.total_mult_adds == theirs
    assert summary.total_params == report.params


X, N = torch.ones(1, 4, 6, 10), 4 * 6 * 10


@pytest.mark.parametrize(
    ("layer", "theirs", "ours"),
    [
        (nn.BatchNorm2d(4), 4 * N, 2 * N),
        (nn.BatchNorm2d(4, affine=False), 2 * N, 2 * N),
        (nn.BatchNorm2d(4, track_running_stats=False), 4 * N, 0),
        (nn.LayerNorm(10), 4 * N, 0),
        (nn.GroupNorm(2, 4), 4 * N, 0),
        (nn.InstanceNorm2d(4), 2 * N, 0),
        (nn.RMSNorm(10), 4 * N, 0),
        (nn.Softmax(-1), 4 * 6 * (3 * 10 - 1), 4 * 6 * (2 * 10 - 1)),
        (Net(lambda m, x: x.softmax(-1)), 0, 4 * 6 * (2 * 10 - 1)),
        (nn.LogSoftmax(-1), 4 * 6 * 3 * 10, 0),
        (nn.AvgPool2d(2), 4 * 3 * 5 * (2 * 2 + 1), 4 * 3 * 5),
        (nn.LeakyReLU(), 0, N),
        (nn.PReLU(), N, 0),
        (nn.AdaptiveAvgPool2d(1), N + 4, N + 4),
        (nn.Upsample(scale_factor=2, mode="bilinear"), 11 * 4 * N, 11 * 4 * N),
        (Net(lambda m, x: F.interpolate(x, scale_factor=2, mode="bilinear")), 0, 11 * 4 * N),
        (Net(lambda m, x: F.adaptive_avg_pool2d(x, 1)), 0, N + 4),
        (nn.Upsample(size=1, mode="area"), 0, N + 4),
        (Net(lambda m, x: F.conv2d(x, torch.ones(3, 4, 1, 1))), 0, N * 3),
        (Net(lambda m, x: torch.einsum("bhik,bhjk->bhijk", x, x)), N * 6, 0),
        (nn.utils.spectral_norm(nn.Linear(10, 3)), N * 3, N * 3 + 3 * 10 + 3),
    ],
)
def test_thops_terms(layer, theirs, ours):
    assert thop.profile(layer, (X,))[0] == ours
    assert as_on_the_page("thop", "ultralytics-thop").profile(layer, (X,), verbose=False)[0] == theirs


@pytest.mark.parametrize(
    ("model", "theirs", "ours"),
    [
        (nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), 2 * (N + N), N + N),
        (nn.Sequential(nn.GELU(), nn.Upsample(scale_factor=2)), 2 * (N + 4 * N), N + 4 * N),
        (nn.Sequential(*[nn.Linear(10, 10, bias=False)] * 3), 3 * N * 10, 3 * N * 10),
        (nn.Sequential(*map(nn.Sequential, [nn.Linear(10, 10, bias=False)] * 3)), 3 * 3 * N * 10, 3 * N * 10),
        (type("Derived", (nn.Linear,), {})(10, 3, bias=False), 0, N * 3),
        (nn.SyncBatchNorm(4), 0, 2 * N),
        (Net(lambda m, x: x.relu()), 0, N),
        (Net(lambda m, x: F.linear(x, torch.ones(3, 10))), 0, N * 3),
        (Net(lambda m, x: x @ x.mT), 0, N * 6),
        (Net(lambda m, x: torch.einsum("bhik,bhjk->bhij", x, x)), 0, N * 6),
        (Net(lambda m, x: F.scaled_dot_product_attention(x, x, x)), 0, 2 * N * 6 + 4 * 6 * 6),
        (Net(lambda m, x: torch.add(torch.mul(x, 2), x)), 2 * N, 0),
        (Net(lambda m, x: m.cell(x[0, 0]), cell=nn.GRUCell(10, 2)), 6 * 2 * (3 * 14 + 7), 6 * 2 * 3 * 14),
    ],
)
def test_ptflops_terms(model, theirs, ours):
    assert by_ptflops(ptflops, model, X) == ours
    assert by_ptflops(as_on_the_page("ptflops", "ptflops"), model, X) == theirs
