import copy
import pickle
from dataclasses import FrozenInstanceError, replace

import pytest
import torch

from analyzer.errors import AnalysisError
from analyzer.predict.gpu import Gpu


def full():
    peaks = {"bfloat16": "71 TFLOP/s", "float32": 35.6e12}
    gpu = Gpu("x", "24GiB", peak_flops=peaks, bandwidth="936GB/s", sms=82, l2_cache="6MiB", link_bandwidth="32G")
    return replace(gpu, watts=350, efficiency={"memory": 0.9, "tensor": 0.8}, launch_us=6)


def test_a_name_and_a_size_are_enough():
    gpu = Gpu("my card", memory="24GiB")
    assert (gpu.name, gpu.memory, gpu.capability, gpu.context) == ("my card", 24 * 2**30, (8, 0), 51 * 2**30 // 100)
    assert (gpu.peak_flops, gpu.bandwidth, gpu.sms, gpu.l2_cache, gpu.link_bandwidth) == ({}, None, None, None, None)


def test_the_datasheet_is_read_with_its_units():
    gpu = full()
    assert gpu.peak_flops == {"float32": 35.6e12, "bfloat16": 71e12}
    assert (gpu.bandwidth, gpu.sms, gpu.l2_cache, gpu.link_bandwidth) == (936e9, 82, 6 * 2**20, 32e9)


@pytest.mark.parametrize(
    ("memory", "size"),
    [("24 GB", 24 * 10**9), ("24564MiB", 24_564 * 2**20), ("23.5gib", 47 * 2**29), (24e9, 24 * 10**9), (2**33, 2**33)],
)
def test_sizes(memory, size):
    assert Gpu("x", memory).memory == size


@pytest.mark.parametrize("watts", [350, 350.0, "350", "350W", " 350 W ", "350.00 w", "350 watts"])
def test_spellings_of_a_power_agree(watts):
    assert Gpu("x", "1GiB", watts=watts).watts == 350


@pytest.mark.parametrize("time", [6, "6", "6us", "6 \u00b5s", "6 \u03bcs", " 6.0 US "])
def test_spellings_of_a_launch_time_agree(time):
    assert Gpu("x", "1GiB", launch_us=time).launch_us == 6


@pytest.mark.parametrize("share", [0.8, "0.8", "80%", " 80 % "])
def test_spellings_of_a_share_agree(share):
    assert Gpu("x", "1GiB", efficiency={" Tensor": share, "memory": 1}).efficiency == {"tensor": 0.8, "memory": 1}


@pytest.mark.parametrize("capability", ["8.6", " 8.6 ", 8.6, (8, 6), [8, 6]])
def test_spellings_of_a_capability_agree(capability):
    assert Gpu("x", "1GiB", capability=capability).capability == (8, 6)


def test_a_whole_capability_and_no_context():
    gpu = Gpu("x", "1GiB", capability=12, context=0)
    assert (gpu.capability, gpu.context) == ((12, 0), 0)


@pytest.mark.parametrize("dtype", ["bf16", "BFloat16", torch.bfloat16])
def test_spellings_of_a_dtype_agree(dtype):
    assert Gpu("x", "1GiB", peak_flops={dtype: "2T"}).peak_flops == {"bfloat16": 2e12}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": " "}, "name must be a string"),
        ({"name": 4090}, "name must be a string"),
        ({"memory": 24}, "memory: 24 is only 24 bytes; give its unit"),
        ({"memory": "81559"}, "only 81,559 bytes"),
        ({"memory": "24G"}, "memory: '24G' is not a clear size"),
        ({"memory": "24Gb"}, "not a clear size"),
        ({"memory": "23,5GiB"}, "not a clear size"),
        ({"memory": 23.5}, "not a clear size"),
        ({"memory": -(2**30)}, "not a clear size"),
        ({"memory": float("inf")}, "not a clear size"),
        ({"memory": True}, "not a clear size"),
        ({"memory": None}, "not a clear size"),
        ({"memory": "1e30GiB"}, "64 bits"),
        ({"context": 500}, "context: 500 is only 500 bytes"),
        ({"capability": 86}, "capability: 86 is not a compute capability"),
        ({"capability": "8.60"}, "not a compute capability"),
        ({"capability": (8, 6, 1)}, "not a compute capability"),
        ({"capability": True}, "not a compute capability"),
        ({"peak_flops": "312T"}, "peak_flops: '312T' names no dtype"),
        ({"peak_flops": {"half": "1T"}}, "no dtype named 'half'; choose from 'float32'"),
        ({"peak_flops": {"bf16": "1T", "bfloat16": "2T"}}, "bfloat16 is given twice"),
        ({"peak_flops": {"bf16": 312}}, "give its unit, as in 312TFLOP/s"),
        ({"bandwidth": 900}, "bandwidth: 900 is only 900 a second"),
        ({"link_bandwidth": "400Gb/s"}, "link_bandwidth: cannot read the rate"),
        ({"sms": 0}, "sms: 0 is not a whole number"),
        ({"sms": 1.5}, "not a whole number"),
        ({"l2_cache": 50}, "l2_cache: 50 is only 50 bytes"),
        *(({"watts": bad}, "watts: .* is not a number above 0") for bad in (0, -5, True, "nan", "inf", "1kW", "3,5")),
        ({"watts": 350_000}, "watts: 350000 is not from 1 to 20,000 watts"),
        ({"launch_us": "6ms"}, "launch_us: '6ms' is not a number above 0; write it like 6 or 6us"),
        ({"launch_us": 6e-6}, "give it in microseconds"),
        ({"efficiency": 0.8}, "efficiency: 0.8 does not say of what"),
        ({"efficiency": {"tensors": 0.8}}, "no efficiency named 'tensors'; choose from 'tensor'"),
        ({"efficiency": {"tensor": 0.8, "Tensor": 0.7}}, "tensor is given twice"),
        *(({"efficiency": {"tensor": bad}}, "is not a share from 0.001 to 1") for bad in (80, "120%", 1e-9)),
        *(({"efficiency": {"tensor": bad}}, "is not a number above 0") for bad in (0, None, True, "0,8")),
    ],
)
def test_a_figure_that_is_not_clear_is_refused_by_name(options, message):
    with pytest.raises(AnalysisError, match=message):
        Gpu(**{"name": "x", "memory": "24GiB"} | options)


def test_it_is_a_value():
    gpu = full()
    reordered = replace(gpu, peak_flops=dict(reversed(list(gpu.peak_flops.items()))))
    copies = [reordered, copy.deepcopy(gpu), pickle.loads(pickle.dumps(gpu)), eval(repr(gpu))]
    assert {gpu, *copies} == {gpu}
    assert {(other.watts, other.efficiency["tensor"], other.launch_us) for other in copies} == {(350, 0.8, 6)}
    assert replace(gpu, memory="48GiB").memory == 48 * 2**30
    assert replace(gpu, peak_flops={"tf32": "1T"}) != gpu


def test_it_cannot_be_changed():
    peaks = {"tf32": 1e12}
    gpu = Gpu("x", "1GiB", peak_flops=peaks)
    peaks["tf32"] = 2e12
    with pytest.raises(FrozenInstanceError):
        gpu.memory = 1
    with pytest.raises(TypeError):
        gpu.peak_flops["tf32"] = 3e12
    assert gpu.peak_flops["tf32"] == 1e12
