import subprocess
from types import SimpleNamespace

import pytest
import torch

from analyzer.measure.card import Card, derived_peaks, read_card
from analyzer.predict.catalog import GPUS

H100 = {"name": "H100", "total_memory": 2**36, "major": 9, "minor": 0, "multi_processor_count": 132, "uuid": "ab-12"}
CLOCKS = {"clock_rate": 1_980_000, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120, "L2_cache_size": 2**25}


def card_of(monkeypatch, properties, answer):
    def run(command, **_):
        assert command[:2] == ["nvidia-smi", "--id=GPU-ab-12"]
        if isinstance(answer, Exception):
            raise answer
        return SimpleNamespace(stdout=answer)

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties))
    monkeypatch.setattr(subprocess, "run", run)
    return read_card(torch.device("cuda", 0))


def test_it_reads_torch_and_nvidia_smi(monkeypatch):
    card = card_of(monkeypatch, H100 | CLOCKS, "700.00, 12, 30, 1755\n")
    assert card == ("H100", 2**36, (9, 0), 132, 2**25, 1.98e9, 2 * 2.619e9 * 5120 / 8, 700, 12 * 2**20, 0.3)
    assert card.bandwidth == pytest.approx(GPUS["h100"].bandwidth, rel=0.01)


def test_an_older_torch_and_a_card_that_tells_little(monkeypatch):
    assert card_of(monkeypatch, H100, "[N/A], 0, [Not Supported], 1755\n")[4:] == (None, 1.755e9, None, None, 0, None)


@pytest.mark.parametrize("answer", [FileNotFoundError(), subprocess.TimeoutExpired("", 1), "No devices were found"])
def test_it_does_without_nvidia_smi(monkeypatch, answer):
    assert card_of(monkeypatch, H100 | CLOCKS, answer)[-3:] == (None, None, None)


@pytest.mark.parametrize(  # the boost clocks of NVIDIA's datasheets
    ("name", "device", "megahertz"),
    [
        ("v100", "Tesla V100", 1530),
        ("t4", "Tesla T4", 1590),
        ("a100-80gb", "A100", 1410),
        ("a40", "A40", 1740),
        ("rtx3090", "GeForce RTX 3090", 1695),
        ("rtx4090", "GeForce RTX 4090", 2520),
        ("l40s", "L40S", 2520),
        ("rtx-pro-6000-workstation", "RTX PRO 6000", 2617),
    ],
)
def test_derived_peaks_are_the_datasheets(name, device, megahertz):
    gpu = GPUS[name]
    derived = derived_peaks(Card(device, gpu.memory, gpu.capability, gpu.sms, hertz=megahertz * 1e6))
    assert derived == pytest.approx(
        {dtype: rate for dtype, rate in gpu.peak_flops.items() if dtype != "float4"}, rel=0.02
    )


def test_no_peak_is_made_up():
    card = Card("GeForce GTX 1660", 2**32, (7, 5), 22, hertz=1e9)
    assert derived_peaks(card) == {"float32": 22 * 128e9}
    assert derived_peaks(card._replace(hertz=None)) == derived_peaks(card._replace(capability=(15, 0))) == {}
