"""Set UPDATE_GOLDEN=1 to overwrite the files in golden/ with what the code gives now."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from analyzer import (
    ActivationAnalyzer,
    FlopAnalyzer,
    complexity_stats_str,
    complexity_stats_table,
    flop_count_str,
    flop_count_table,
    parameter_count_table,
)
from tests.compat.nets import IMAGE, ROWS, small_cnn, with_unknown
from tests.nets import Net
from tests.render.samples import check_golden

LAYOUTS = [complexity_stats_table, flop_count_table, complexity_stats_str]


def hazards():
    """Chains to fold, a shared module, unused ones, a borrowed weight, and work without parameters."""
    shared = nn.Linear(7, 7)
    return Net(
        lambda m, x: m.chain(m.borrower(m.b(m.a(m.gram(x) * m.gain)))),
        gram=Net(lambda m, x: x @ x.T @ x),
        a=nn.Sequential(shared, nn.ReLU()),
        b=nn.Sequential(shared, nn.LayerNorm(7)),
        borrower=Net(lambda m, x: F.linear(x, m.fc.weight), fc=nn.Linear(7, 40)),
        chain=nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(40, 3000), nn.Tanh()))),
        spare=nn.ModuleList([nn.Linear(2, 3), nn.ReLU()]),
        gain=nn.Parameter(torch.ones(())),
    )


MODELS = {
    "hazards": lambda: (hazards(), ROWS),
    "cnn": lambda: (small_cnn(), IMAGE),
    "folded root": lambda: (Net(lambda m, x: m.wrapped(x), wrapped=nn.Sequential(small_cnn())), IMAGE),
    "one layer": lambda: (nn.Linear(7, 2), ROWS),
    "small numbers": lambda: (nn.Sequential(nn.Linear(7, 2), nn.Linear(2, 1)), ROWS),
    "no parameters": lambda: (nn.Sequential(Net(lambda m, x: x @ x.T), nn.ReLU()), ROWS),
    "nothing": lambda: (nn.ReLU(), ROWS),
}


@pytest.mark.parametrize("mode", ["owner", "caller"])
@pytest.mark.parametrize("name", MODELS)
def test_layouts_equal_the_references(name, mode, mmengine, fvcore):
    job = MODELS[name]()

    def pair(*classes):
        return [cls(*job).ancestor_mode(mode) for cls in classes]

    ours = pair(FlopAnalyzer, ActivationAnalyzer)
    boxed = pair(mmengine.FlopAnalyzer, mmengine.ActivationAnalyzer)
    piped = pair(fvcore.FlopCountAnalysis, fvcore.ActivationCountAnalysis)
    for depth, both, shapes in [(3, True, True), (0, False, True), (1, True, False), (9, False, False)]:
        for layout, reference, theirs in [
            (complexity_stats_table, mmengine.print_helper.complexity_stats_table, boxed),
            (flop_count_table, fvcore.flop_count_table, piped),
        ]:
            expected = reference(theirs[0], depth, theirs[1] if both else None, shapes)
            assert layout(ours[0], depth, ours[1] if both else None, shapes) == expected
    assert complexity_stats_str(*ours) == mmengine.print_helper.complexity_stats_str(*boxed)
    assert flop_count_str(ours[0]) == fvcore.flop_count_str(piped[0])


@pytest.mark.parametrize("depth", [0, 1, 3, 9])
def test_parameter_table_equals_mmengine(depth, mmengine):
    large = nn.Sequential(nn.Linear(500_000, 400_000, device="meta"))
    for model in (hazards(), large):
        assert parameter_count_table(model, depth) == mmengine.parameter_count_table(model, depth)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_golden(layout, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    model = hazards()
    text = layout(FlopAnalyzer(model, ROWS), activations=ActivationAnalyzer(model, ROWS))
    text = text.replace("elementwise_affine=True\n", "elementwise_affine=True, bias=True\n")  # as newer torch has it
    check_golden(Path(__file__).with_name("golden") / f"{layout.__name__}.txt", text)


def test_columns_add_up():
    model = nn.Sequential(nn.Linear(4, 3), nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 5)))
    table = flop_count_table(FlopAnalyzer(model, torch.ones(2, 4)), max_depth=1, show_param_shapes=False)
    root, *children = ([int(cell) for cell in line.split("|")[2:4]] for line in table.splitlines()[2:])
    assert root == [sum(column) for column in zip(*children)] == [15 + 8 + 15, 2 * (12 + 6 + 10)]


@pytest.mark.parametrize("layout", [*LAYOUTS, lambda flops: parameter_count_table(flops._model)])
def test_names_stay_text(layout):
    names = ["[bold]x", ":smile:", "y" * 300, "a\x1b[2J\nb"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(7, 7))
    text = layout(FlopAnalyzer(model, ROWS))
    assert all(name in text for name in [*names[:3], r"a\x1b[2J\nb"])
    assert "\x1b" not in text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unknown_operators_are_named(layout):
    flops = FlopAnalyzer(with_unknown(), ROWS).unsupported_ops_warnings(False)
    assert "compat_tests::opaque x2 in 'odd'" in layout(flops).splitlines()[-1]


def test_rendering_leaves_the_settings(caplog):
    flops = FlopAnalyzer(hazards(), ROWS)
    complexity_stats_table(flops)
    assert not caplog.records
    flops.copy().total()
    assert "never called" in caplog.text


def test_nesting_200_deep():
    model = nn.Linear(7, 7)
    for _ in range(200):
        model = nn.Sequential(nn.Linear(7, 7), model)
    flops = FlopAnalyzer(model, ROWS)
    assert flops.total() == 201 * 3 * 7 * 7
    assert len(flop_count_table(flops, max_depth=200, show_param_shapes=False).splitlines()) == 2 + 401
    assert " " * 400 + "(1): Linear(" in complexity_stats_str(flops)


def test_arch_string_is_torchs_with_counts_added():
    model = small_cnn()
    model.register_module("gone", None)
    model.same = nn.Identity()
    text = complexity_stats_str(FlopAnalyzer(model, IMAGE)).split("\n", 1)[1]
    assert re.sub(r"#params: \S+, #flops: [\w./]+|\s", "", text) == re.sub(r"\s", "", str(model))


def test_module_that_holds_its_owner():
    model = Net(lambda m, x: m.fc(x), fc=nn.Linear(7, 5))
    model.fc.owner = model
    assert "(owner): Net(...)" in complexity_stats_str(FlopAnalyzer(model, ROWS))


def test_exported_program_renders_like_its_module():
    model = small_cnn()
    exported = FlopAnalyzer(torch.export.export(model, (IMAGE,)), IMAGE)
    assert complexity_stats_table(exported) == complexity_stats_table(FlopAnalyzer(model, IMAGE))
    assert "  (head): Linear(#params: 0.85K, #flops: 1.68K)" in complexity_stats_str(exported)


def test_analyses_that_do_not_fit(fvcore):
    with pytest.raises(TypeError, match="not a fvcore"):
        flop_count_table(fvcore.FlopCountAnalysis(nn.Linear(7, 5), ROWS))
    with pytest.raises(ValueError, match="different models"):
        complexity_stats_str(FlopAnalyzer(small_cnn(), IMAGE), ActivationAnalyzer(nn.Linear(7, 5), ROWS))
