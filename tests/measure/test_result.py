import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from analyzer import AnalysisError, filter_modules
from analyzer.measure import Profile
from tests.measure.virtual import Block, Timed, net, spend, virtual_profile


@pytest.fixture(scope="module")
def model():
    return net()


@pytest.fixture(scope="module")
def result(model):
    return virtual_profile(model)


def test_an_index_points_to_thops_function(result):
    with pytest.raises(KeyError, match=r"has no item 0\. .* from analyzer\.thop import profile"):
        result[0]
    with pytest.raises(KeyError) as caught:
        result["macs"]
    assert caught.value.args == ("macs",)


def test_the_keys_and_units_of_torchtops(model, result):
    flops = [3 * 7 * 50, 2 * 3 * 50 * 50, 3 * 50 * 2]
    params, reads, writes = [7 * 50, 50 * 50, 50 * 2], [3 * 7, 2 * 3 * 50, 3 * 50], [3 * 50, 2 * 3 * 50, 3 * 2]
    tops = [count / seconds / 1e12 for count, seconds in zip(flops, (0.010, 0.006, 0.001))]
    intensities = [count / sum(elements) for count, *elements in zip(flops, params, reads, writes)]
    assert result == {
        "layer_name_list": ["stem", "block.twice", "head"],
        "module_list": [model.stem, model.block.twice, model.head],
        "input_shape_list": [[[[3, 7]]], [[[3, 50]]], [[[3, 50]]]],
        "latency_list": [10, 6, 1],
        "flops_list": flops,
        "tops_list": pytest.approx(tops),
        "arithmetric_intensity_list": intensities,
        "params_list": params,
        "read_counts_list": reads,
        "write_counts_list": writes,
        "total_latency": 17,
        "total_flops": sum(flops),
        "total_tops": pytest.approx(sum(tops)),
        "total_arithmetric_intensity": sum(intensities),
        "total_params": sum(params),
        "total_read_counts": sum(reads),
        "total_write_counts": sum(writes),
    }


def test_lists_are_in_running_order_and_hold_only_leaves_with_a_count():
    class Backwards(nn.Sequential):
        def forward(self, x):
            return self[0](self[1](self[2](x))) @ torch.ones(7, 2)

    result = virtual_profile(Backwards(nn.LayerNorm(7), nn.ReLU(), nn.Linear(7, 7)))
    assert result["layer_name_list"] == ["2", "0"]


@pytest.mark.parametrize(
    ("targets", "names", "ms"),
    [
        (["Linear"], ["stem", "block.twice", "head"], 17),
        ("torch.nn.Linear", ["stem", "block.twice", "head"], 17),
        (nn.Linear, ["stem", "block.twice", "head"], 17),
        ({Timed}, ["stem", "block.twice", "head"], 17),
        (["Block"], ["block.twice"], 9),
        ([Block, "Timed"], ["stem", "block.twice", "head"], 20),
        (["Conv3d"], [], 0),
        ([], [], 0),
    ],
)
def test_totals_follow_the_filter_and_count_nothing_twice(result, targets, names, ms):
    kept = filter_modules(result, targets)
    latency = dict(zip(result["layer_name_list"], result["latency_list"]))
    assert kept["layer_name_list"] == names
    assert kept["total_latency"] == sum(latency[name] for name in names)
    assert kept.timings.overall(kept.report).ms == ms
    assert f"{ms / 20:.0%}".rstrip("%") in next(line for line in str(kept).splitlines() if line.startswith("Kept"))
    assert result["total_latency"] == 17


def test_filters_compose(result):
    kept = filter_modules(filter_modules(result, Block), "Linear")
    assert [layer.name for layer in kept.layers()] == ["block.twice"]


def test_a_class_is_not_mistaken_for_another_of_its_name(result):
    assert filter_modules(result, type("Timed", (nn.Module,), {}))["layer_name_list"] == []


def test_bad_filters(result, model):
    with pytest.raises(AnalysisError, match=r"no module class named 'Blok'.*'Block'"):
        filter_modules(result, ["Blok"])
    with pytest.raises(AnalysisError, match="not a Sequential object"):
        filter_modules(result, model)
    with pytest.raises(AnalysisError, match="not the class int"):
        filter_modules(result, [int])
    with pytest.raises(AnalysisError, match="takes the result of profile"):
        filter_modules(dict(result), ["Linear"])


def test_it_prints_as_its_table(result):
    assert str(result) == repr(result) == result.table() == repr(copy.deepcopy(result))
    assert repr(result.table()) == repr(result)


def test_its_totals_are_the_whole_models_and_not_the_leaves():
    class Attending(nn.Sequential):
        def forward(self, x):
            spend(4)
            return self[0](x) @ torch.ones(5, 2)

    result = virtual_profile(Attending(Timed(7, 5, 1), nn.Embedding(11, 13)))
    assert (result["total_latency"], result["total_flops"], result["total_params"]) == (1, 3 * 7 * 5, 7 * 5)
    macs = 3 * 7 * 5 + 3 * 5 * 2
    assert (result.ms, result.macs, result.flops, result.params) == (1 + 4, macs, 2 * macs, 7 * 5 + 11 * 13)
    assert result.total("activations") == 3 * 5 + 3 * 2


@pytest.mark.parametrize(
    ("targets", "ms", "macs", "sums", "params"),
    [
        ("Block", 9, 2 * 3 * 50 * 50, 3 * 50, 50 * 50 + 2 * 3 + 3),
        (["Block", "Timed"], 20, 3 * (7 * 50 + 2 * 50 * 50 + 50 * 2), 3 * 50, 7 * 50 + 50 * 50 + 2 * 3 + 3 + 50 * 2),
        ("Linear", 17, 3 * (7 * 50 + 2 * 50 * 50 + 50 * 2), 0, 7 * 50 + 50 * 50 + 50 * 2),
        ("GRU", 0, 0, 0, 0),
    ],
)
def test_its_totals_follow_a_filter(result, targets, ms, macs, sums, params):
    kept = filter_modules(result, targets)
    assert (kept.ms, kept.macs, kept.flops, kept.params) == (ms, macs, 2 * macs + sums, params)
    assert kept.report == result.report
    assert list(kept.to_pandas().loc[0, ["module", "measured_ms", "macs", "params"]]) == ["", ms, macs, params]


def test_a_frame_has_each_module_that_ran(result, tmp_path):
    frame = result.to_pandas()
    assert frame[["module", "depth", "calls", "measured_ms", "own_measured_ms", "own_macs"]].values.tolist() == [
        ["", 0, 1, 20, 0, 0],
        ["stem", 1, 1, 10, 10, 3 * 7 * 50],
        ["block", 1, 1, 9, 3, 0],
        ["block.twice", 2, 2, 6, 6, 2 * 3 * 50 * 50],
        ["head", 1, 1, 1, 1, 3 * 50 * 2],
    ]
    result.save(tmp_path / "p.csv")
    assert list(frame) == (tmp_path / "p.csv").read_text().splitlines()[0].split(",")


def test_a_spread_that_was_not_measured_is_missing(result):
    assert list(filter_modules(result, "Block").to_pandas()["measured_spread_ms"].isna()) == [True, False, False]
    once = Profile(result.report, replace(result.timings, repeats=1)).to_pandas()
    assert once[["measured_spread_ms", "own_measured_spread_ms"]].isna().all(axis=None)


def test_a_ranking_keeps_the_meaning_of_the_columns(result):
    columns = ["module", "measured_ms", "own_measured_ms"]
    assert result.to_pandas(top=3)[columns].values.tolist() == [
        ["stem", 10, 10],
        ["block.twice", 6, 6],
        ["block", 9, 3],
    ]


@pytest.mark.parametrize("targets", [None, Block])
def test_a_saved_profile_loads_and_filters_without_the_model(result, targets, tmp_path):
    saved = filter_modules(result, targets) if targets else result
    saved.save(tmp_path / "p.JSON")
    loaded = Profile.load(tmp_path / "p.JSON")
    assert (loaded.timings, loaded.report) == (saved.timings, saved.report)
    assert loaded == {**saved, "module_list": [None] * len(saved["module_list"])}
    assert filter_modules(loaded, nn.Linear).table() == filter_modules(saved, nn.Linear).table()


@pytest.mark.parametrize(("name", "mark"), [("p.png", b"\x89PNG"), ("p.SVG", b"<svg"), ("p.html", b"<html")])
def test_the_extension_chooses_the_format(result, tmp_path, name, mark):
    result.save(tmp_path / name)
    assert mark in (tmp_path / name).read_bytes()[:400]


def test_a_wrong_extension_writes_nothing(result, tmp_path):
    with pytest.raises(AnalysisError, match=r"\.json"):
        result.save(tmp_path / "p.xlsx")
    with pytest.raises(AnalysisError, match=r"use \.png, \.svg or"):
        result.plot(tmp_path / "p.json")
    assert not list(tmp_path.iterdir())


def test_wrappers_use_up_no_level_of_the_tree():
    result = virtual_profile(nn.Sequential(nn.Sequential(net())))
    assert "stem" in result.table(max_depth=1) and "twice" not in result.table(max_depth=1)
    assert "stem" not in result.table(max_depth=0)
