import pytest

from analyzer.errors import AnalysisError
from analyzer.predict.catalog import GPUS, find_gpu

GIB = 2**30
# What torch.cuda.get_device_name() gives, the built-in name, the size on the box and the compute capability.
DEVICES = [
    ("NVIDIA B300 SXM6 AC", "b300", 288, (10, 3)),
    ("NVIDIA GB200", "gb200", 186, (10, 0)),
    ("NVIDIA B200", "b200", 180, (10, 0)),
    ("NVIDIA H200", "h200", 141, (9, 0)),
    ("NVIDIA GH200 480GB", "gh200-96gb", 96, (9, 0)),
    ("NVIDIA H100 80GB HBM3", "h100", 80, (9, 0)),
    ("NVIDIA H100 PCIe", "h100-pcie", 80, (9, 0)),
    ("NVIDIA A100-SXM4-80GB", "a100-80gb", 80, (8, 0)),
    ("NVIDIA A100 80GB PCIe", "a100-80gb-pcie", 80, (8, 0)),
    ("NVIDIA A100-SXM4-40GB", "a100-40gb", 40, (8, 0)),
    ("NVIDIA A100-PCIE-40GB", "a100-40gb-pcie", 40, (8, 0)),
    ("NVIDIA A40", "a40", 48, (8, 6)),
    ("NVIDIA A30", "a30", 24, (8, 0)),
    ("NVIDIA L40S", "l40s", 48, (8, 9)),
    ("NVIDIA L4", "l4", 24, (8, 9)),
    ("Tesla T4", "t4", 16, (7, 5)),
    ("Tesla V100-SXM2-32GB", "v100", 32, (7, 0)),
    ("Tesla V100-PCIE-32GB", "v100-pcie", 32, (7, 0)),
    ("Tesla V100-SXM2-16GB", "v100-16gb", 16, (7, 0)),
    ("Tesla V100-PCIE-16GB", "v100-16gb-pcie", 16, (7, 0)),
    ("Tesla P100-PCIE-16GB", "p100", 16, (6, 0)),
    ("Tesla P4", "p4", 8, (6, 1)),
    ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000-workstation", 96, (12, 0)),
    ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000-max-q", 96, (12, 0)),
    ("NVIDIA RTX A6000", "rtx-a6000", 48, (8, 6)),
    ("NVIDIA GeForce RTX 5090", "rtx5090", 32, (12, 0)),
    ("NVIDIA GeForce RTX 4090", "rtx4090", 24, (8, 9)),
    ("NVIDIA GeForce RTX 3090", "rtx3090", 24, (8, 6)),
]


def test_every_built_in_gpu_is_in_the_table():
    assert sorted(name for _, name, _, _ in DEVICES) == sorted(GPUS)


@pytest.mark.parametrize(("device", "name", "gigabytes", "capability"), DEVICES)
def test_a_gpu_is_found_by_its_names(device, name, gigabytes, capability):
    gpu = GPUS[name]
    spellings = [device, device.lower(), name, name.upper(), name.replace("-", "_"), f" {name.replace('-', ' ')} "]
    assert {find_gpu(spelling) for spelling in spellings} == {gpu}
    assert (gpu.name, gpu.capability) == (name, capability)
    assert 0.87 * gigabytes * GIB < gpu.memory < gigabytes * GIB


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("H100 SXM5", "h100"),
        ("h100-80gb", "h100"),
        ("H100 80 GB PCI-E", "h100-pcie"),
        ("A100 80G", "a100-80gb"),
        ("a10040gb", "a100-40gb"),
        ("a100-pcie-80gb", "a100-80gb-pcie"),
        ("RTX 4090 24GB", "rtx4090"),
        ("4090", "rtx4090"),
        ("V100 16GB", "v100-16gb"),
        ("v100-32gb", "v100"),
    ],
)
def test_names_as_people_type_them(spelling, name):
    assert find_gpu(spelling).name == name


@pytest.mark.parametrize(
    "other",
    [
        "NVIDIA H100 NVL",
        "NVIDIA H100 96GB",
        "NVIDIA H200 NVL",
        "NVIDIA GH200 144G HBM3e",
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "NVIDIA A100-SXM-64GB",
        "NVIDIA A10",
        "NVIDIA A40-8Q",
        "NVIDIA L40",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA GeForce RTX 5090 D",
        "NVIDIA GeForce RTX 3090 Ti",
        "NVIDIA RTX 6000 Ada Generation",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        "Tesla P100-PCIE-12GB",
        "Tesla P40",
        "rtx4090-48gb",
        "a100 40gb 80gb",
        "",
    ],
)
def test_another_card_is_never_taken_for_a_built_in_one(other):
    with pytest.raises(AnalysisError, match=r"no GPU named .*`flop-analyzer gpus`"):
        find_gpu(other)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a100", "say 'a100-80gb' or 'a100-80gb-pcie' or 'a100-40gb' or 'a100-40gb-pcie'"),
        ("A100 PCIe", "say 'a100-80gb-pcie' or 'a100-40gb-pcie'"),
        ("gh200", "say 'gh200-96gb'"),
        ("h1000", "did you mean 'h100'"),
        ("rtx4080", "did you mean 'rtx4090'"),
        ("h100-94gb", r"did you mean 'h100' or 'h100-pcie'\?"),
        ("rtx-pro-6000", "did you mean 'rtx-pro-6000-max-q'.*'rtx-pro-6000-workstation'"),
    ],
)
def test_an_ambiguous_or_wrong_name_gets_the_nearest(name, message):
    with pytest.raises(AnalysisError, match=message):
        find_gpu(name)


def test_figures_have_their_units():
    h100 = GPUS["h100"]
    assert (h100.memory, h100.context) == (7919 * GIB // 100, 51 * GIB // 100)
    assert (h100.peak_flops["bfloat16"], h100.bandwidth, h100.link_bandwidth) == (989.4e12, 3350e9, 450e9)
    assert (h100.sms, h100.l2_cache) == (132, 50 * 2**20)
    assert GPUS["t4"].memory == 16 * GIB * 15 // 16 - GIB // 2
    assert GPUS["t4"].peak_flops == {"float32": 8.1e12, "float16": 65e12, "int8": 130e12}


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_no_peak_is_for_a_dtype_that_the_card_lacks(gpu):
    first = {"tf32": (8, 0), "bfloat16": (8, 0), "float8": (8, 9), "float4": (10, 0)}
    assert [dtype for dtype in gpu.peak_flops if gpu.capability < first.get(dtype, (0, 0))] == []
