"""analyzer.thop, beside hand formulas and the real library."""

import copy
import inspect
import warnings

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, analyze
from analyzer.errors import AnalysisWarning
from analyzer.thop import clever_format, profile
from tests.compat.nets import CONV, IMAGE, LINEAR, NORM, ROWS, Swish, small_cnn, with_swish, with_unknown
from tests.nets import Net

BIAS = 2 * 4 * 5 * 7
PRODUCTS = 3 * 7 * 5 + 3 * 5 * 2  # of with_swish on ROWS


@pytest.fixture
def thop():
    return pytest.importorskip("thop")


def add_outputs(module, inputs, output):
    module.total_ops += output.numel()


def test_the_arguments_are_thops(thop):
    for ours, theirs in [(profile, thop.profile), (clever_format, thop.clever_format)]:
        defaults = [[(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)]
        assert defaults[0] == defaults[1]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_count_is_the_thop_convention_in_eval_mode(device, capsys):
    model, image = small_cnn().train().to(device), IMAGE.to(device)
    result = profile(model, inputs=(image,))
    assert result == (CONV + BIAS + NORM + LINEAR, (4 * 27 + 4) + 2 * 4 + (140 * 6 + 6))
    assert list(map(type, result)) == [float, float]
    assert capsys.readouterr().out == ""
    assert result[0] == analyze(model.eval(), image).total("thop")


def test_inputs_are_unpacked_as_thop_does():
    model = Net(lambda m, left, right: left @ right)
    assert profile(model, [ROWS, torch.ones(7, 5)])[0] == 3 * 7 * 5
    assert profile(with_swish(), torch.ones(1, 3, 7))[0] == PRODUCTS


def test_stride_changes_nothing():
    model = nn.Conv2d(3, 4, 2, stride=2, bias=False)
    assert profile(model, (torch.ones(1, 3, 32, 48),), stride=2, min_cells=2)[0] == 4 * 16 * 24 * 3 * 2 * 2


def test_the_model_is_left_as_it_was():
    model = small_cnn().train()
    before = copy.deepcopy(model.state_dict()), [set(vars(module)) for module in model.modules()]
    profile(model, (IMAGE,), custom_ops={nn.BatchNorm2d: add_outputs, nn.ReLU: count_positive})
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert [set(vars(module)) for module in model.modules()] == before[1]
    assert all(module.training for module in model.modules())


def test_work_that_eval_itself_does_is_left_out():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += torch.ones(5, 2) @ torch.ones(2, 7)
            return super().train(mode)

    model = Merging(7, 5)
    weight = model.weight.detach().clone()
    assert profile(model, (ROWS,))[0] == 3 * 7 * 5
    assert torch.equal(model.weight, weight)


def add_a_tensor(module, inputs, output):
    module.total_ops += torch.DoubleTensor([inputs[0].numel()])


def assign_a_tensor(module, inputs, output):
    module.total_ops = torch.Tensor([output.nelement()])
    module.total_params[0] = 99


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("rule", "added"), [(add_outputs, 15), (add_a_tensor, 15), (assign_a_tensor, 15), (None, 0)])
def test_styles_of_rule(rule, added, device):
    assert profile(with_swish().to(device), (ROWS.to(device),), {Swish: rule}) == (PRODUCTS + added, 40 + 12)


def test_a_rule_replaces_the_count_of_subclasses_too_and_adds_up_over_calls():
    layer = type("Derived", (nn.Linear,), {})(7, 7)
    assert profile(nn.Sequential(layer, layer), (ROWS,), {nn.Linear: add_outputs}) == (2 * 3 * 7, 7 * 7 + 7)


def test_a_rule_for_every_module_is_only_a_fallback():
    assert profile(with_swish(), (ROWS,), {nn.Module: add_outputs})[0] == PRODUCTS + 3 * 5


def test_a_rule_gets_arguments_that_came_by_keyword():
    model = Net(lambda m, x: m.act(x=x), act=Swish())
    assert profile(model, (ROWS,), {Swish: add_a_tensor})[0] == 3 * 7


def count_positive(module, inputs, output):
    module.total_ops += (inputs[0] > 0).sum().item()


def test_a_rule_may_read_values_if_there_are_any():
    x = torch.tensor([1.0, -2.0, 3.0])
    assert profile(Swish(), (x,), {Swish: count_positive})[0] == 2
    with pytest.raises(AnalysisError, match="meta device"):
        profile(Swish(), (x.to("meta"),), {Swish: count_positive})


def test_a_rule_for_a_block_replaces_its_own_work_and_not_its_layers(capsys, caplog):
    model = Net(lambda m, x: m.fc(x) @ torch.ones(5, 4), fc=nn.Linear(7, 5))
    assert profile(model, (ROWS,), {Net: add_outputs}, verbose=False)[0] == 3 * 7 * 5 + 3 * 4
    assert capsys.readouterr().out == ""
    assert "The layers inside Net are counted in addition" in caplog.text
    assert f"the rule gives {3 * 4} and the layers add {3 * 7 * 5}" in caplog.text
    caplog.clear()
    profile(model, (ROWS,), {nn.Linear: add_outputs})
    assert (capsys.readouterr().out, caplog.text) == ("[INFO] Linear is counted by add_outputs().\n", "")


def test_a_rule_that_adds_nothing_hides_no_product_in_the_blocks_inside():
    model = nn.Sequential(Net(lambda m, x: x @ x.T))
    assert profile(model, (ROWS,), {nn.Sequential: None})[0] == 3 * 7 * 3
    assert profile(model, (ROWS,), {nn.Sequential: add_outputs})[0] == 3 * 3


def test_layer_info_nests_and_has_work_done_by_functions():
    block = Net(lambda m, x: m.fc(x) @ torch.ones(5, 4), fc=nn.Linear(7, 5))
    *totals, layers = profile(nn.Sequential(block, nn.Linear(4, 2)), (ROWS,), ret_layer_info=True)
    assert totals == [3 * (7 * 5 + 5 * 4 + 4 * 2), 40 + 10]
    assert layers == {"0": (3 * (7 * 5 + 5 * 4), 40, {"fc": (3 * 7 * 5, 40, {})}), "1": (3 * 4 * 2, 10, {})}


def test_tied_frozen_and_lazy_parameters():
    model = nn.Sequential(nn.Linear(7, 7, bias=False), nn.Linear(7, 7).requires_grad_(False), nn.LazyLinear(2))
    model[1].weight = model[0].weight
    _, params, layers = profile(model, (ROWS,), ret_layer_info=True)
    assert (params, [row[1] for row in layers.values()]) == (49 + 7 + 16, [49, 49 + 7, 16])


def test_an_unknown_operator_is_warned_of_unless_a_rule_covers_it(capsys):
    with pytest.warns(AnalysisWarning, match="compat_tests::opaque x2 in 'odd'") as caught:
        assert profile(with_unknown(), (ROWS,), report_missing=True)[0] == 3 * 7 * 5
    assert caught[0].filename == __file__
    assert "compat_tests::opaque" in capsys.readouterr().out
    with warnings.catch_warnings():
        warnings.simplefilter("error", AnalysisWarning)
        assert profile(with_unknown(), (ROWS,), {Net: None})[0] == 3 * 7 * 5


def test_only_notes_on_the_count_are_logged(caplog):
    profile(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (torch.ones(1, 5, 8),))
    profile(Net(lambda m, x: m.att(x, x, x), att=nn.MultiheadAttention(8, 2)), (torch.ones(5, 1, 8),))
    assert caplog.text == ""
    profile(Net(lambda m, x: m.fc(x) if m.fc(x).sum() > 0 else x, fc=nn.Linear(7, 5)), (ROWS,))
    assert "depends on the data" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.relu, (ROWS,)), TypeError, "must be a torch.nn.Module"),
        ((Swish(), {"x": ROWS}), TypeError, "tuple or list"),
        ((Swish(), (ROWS,), [add_outputs]), TypeError, "custom_ops must be a dict"),
        ((Swish(), (ROWS,), {Swish: 3}), TypeError, "must be a function"),
        ((Swish(), (ROWS,), {Swish: lambda m, x, y: m.width}), AnalysisError, "counting rule .* AttributeError"),
        ((nn.Linear(8, 5), (ROWS,)), RuntimeError, "cannot be multiplied"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        profile(*arguments)


def test_a_key_that_is_no_class_is_warned_of():
    with pytest.warns(UserWarning, match="'Swish' in custom_ops has no effect"):
        assert profile(with_swish(), (ROWS,), {"Swish": add_outputs})[0] == PRODUCTS


def test_results_equal_thops_where_the_rules_agree(thop):
    shared = nn.Linear(7, 7)
    for model in (with_swish(), nn.Sequential(shared, nn.Sequential(shared, Swish()))):
        for rules in ({}, {Swish: add_a_tensor}, {nn.Linear: add_outputs}, {nn.Sequential: add_outputs}):
            assert profile(model, (ROWS,), rules, False, True) == thop.profile(model, (ROWS,), rules, False, True)


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (small_cnn, IMAGE),
        (lambda: nn.Sequential(nn.LayerNorm(7), Net(lambda m, x: x @ x.T)), ROWS),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.ones(3, 5, 8)),
        (lambda: nn.LSTM(8, 3, 2, bidirectional=True), torch.ones(5, 2, 8)),
    ],
)
def test_thops_own_rules_give_thops_figures(build, x, thop):
    from thop.profile import register_hooks

    assert profile(build(), (x,), register_hooks) == thop.profile(build(), (x,))


def test_clever_format():
    assert clever_format(999) == "999.00B"
    assert clever_format([1000]) == "1.00K"
    assert clever_format((2.5e6, -3e9, 4.25e15), "%.1f") == ("2.5M", "-3.0G", "4250.0T")


def test_clever_format_equals_thops(thop):
    numbers = [0, 0.5, *(sign * (10**power + step) for sign in (1, -1) for power in range(16) for step in (-1, 0, 1))]
    assert clever_format(numbers, "%.3f") == thop.clever_format(numbers, "%.3f")
