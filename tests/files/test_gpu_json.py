import json
from dataclasses import replace
from pathlib import Path

import pytest

from analyzer.errors import AnalysisError
from analyzer.estimates import as_gpu
from analyzer.files import document, gpu_json
from analyzer.predict.catalog import GPUS
from analyzer.predict.gpu import Gpu

TYPED = {"name": "größe", "memory": "24GiB"}


@pytest.fixture
def read(tmp_path):
    def read_back(data, encoding="utf-8"):
        text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
        (tmp_path / "card.json").write_bytes(text.encode(encoding))
        return as_gpu(str(tmp_path / "card.json"))

    return read_back


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("more", [{}, {"version": 1}, {"format": "flop-analyzer GPU"}, {"sms": None, "like": None}])
def test_a_typed_file(read, more, encoding):
    assert read(TYPED | more, encoding) == Gpu("größe", 24 * 2**30)


def test_quotes_around_numbers_and_spaces_around_values_change_nothing(read):
    typed = {"version": "1", "name": " x ", "memory": " 25769803776 ", "capability": "8.6", "sms": "82"}
    assert read(typed) == Gpu("x", 24 * 2**30, capability=(8, 6), sms=82)


def test_like_starts_from_a_built_in_gpu(read):
    base = GPUS["rtx4090"]
    gpu = read({"name": "modded", "like": "RTX 4090", "memory": "47GiB", "peak_flops": {"bf16": "330T"}})
    assert gpu == replace(base, name="modded", memory=47 * 2**30, peak_flops={**base.peak_flops, "bfloat16": 330e12})
    assert read({"name": "same", "like": "rtx4090"}) == replace(base, name="same")


def test_like_keeps_the_efficiencies_that_the_file_leaves_out(read, monkeypatch):
    monkeypatch.setitem(GPUS, "t4", replace(GPUS["t4"], efficiency={"tensor": 0.4, "memory": 0.7}))
    gpu = read({"name": "x", "like": "t4", "efficiency": {"memory": "80%"}, "watts": "60 W", "launch_us": "6 µs"})
    assert (gpu.efficiency, gpu.watts, gpu.launch_us) == ({"tensor": 0.4, "memory": 0.8}, 60, 6)
    assert read(document.dumps(gpu_json.encode(gpu))) == gpu


@pytest.mark.parametrize("gpu", [*GPUS.values(), Gpu("bare", "1GiB", context=0)], ids=lambda gpu: gpu.name)
def test_a_written_file_reads_back(read, gpu):
    assert read(document.dumps(gpu_json.encode(gpu))) == gpu


def test_the_sample_of_version_1_opens():
    assert as_gpu(Path(__file__).with_name("samples") / "gpu-v1.json") == Gpu(
        "my card",
        24 * 2**30,
        capability=(8, 6),
        context=400 * 2**20,
        peak_flops={"float32": 35.6e12, "bfloat16": 71e12},
        bandwidth=936e9,
        sms=82,
        l2_cache=6 * 2**20,
        link_bandwidth=32e9,
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"name": "x", "memroy": "24GiB"}, "no field named 'memroy'; did you mean 'memory'"),
        (TYPED | {"compute_capability": 8.6}, "did you mean 'capability'"),
        (TYPED | {"zzz": None}, "the fields are name, memory, capability"),
        ({"name": "x"}, 'the field "memory" is missing'),
        ({"like": "h100"}, 'the field "name" is missing'),
        ({"name": "x", "like": "a100"}, "more than one size of memory"),
        ({"name": "x", "like": 4090}, '"like" must be the name of a built-in GPU'),
        ({"name": "x", "memory": 24}, "memory: 24 is only 24 bytes"),
        (TYPED | {"version": 2, "efficiency": 0.8}, "upgrade flop-analyzer"),
        ({"format": "flop-analyzer report", "version": 1}, "not a flop-analyzer GPU"),
        ([TYPED], "holds one object"),
        ('{"name": "x", "memory": 24GiB}', "line 1, column 27"),
        ('{"name": "x", "memory": "1GiB", "memory": "2GiB"}', "'memory' twice"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(read, data, message):
    with pytest.raises(AnalysisError, match=f"cannot read '.*card.json': .*{message}"):
        read(data)


def test_a_name_a_path_or_a_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("h100", "card"):
        Path(name).write_text(json.dumps(TYPED))
    Path("a100").mkdir()
    gpu = Gpu("größe", "24GiB")
    assert as_gpu(gpu) is gpu
    assert as_gpu("h100") is GPUS["h100"]
    assert as_gpu(Path("h100")) == as_gpu("./card") == gpu
    for value, message in [("a100", "more than one size"), ("h100.json", "No such file"), (None, "must be a name")]:
        with pytest.raises(AnalysisError, match=message):
            as_gpu(value)
