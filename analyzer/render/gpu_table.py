"""GPUs and their figures, as text."""

from __future__ import annotations

from collections.abc import Iterable

from analyzer.predict.gpu import EFFICIENCIES, Gpu
from analyzer.render.sheet import Sheet, text_sheet
from analyzer.render.units import format_bytes

_ABSENT = "-"


def gpu_list(gpus: Iterable[Gpu], width: int | None) -> str:
    """A row for each GPU."""
    header = ["GPU", "Memory", "Capability", "float16 TFLOP/s", "Memory GB/s", "Link GB/s"]
    rows = [
        [
            gpu.name,
            format_bytes(gpu.memory),
            "{}.{}".format(*gpu.capability),
            _scaled(gpu.peak_flops.get("float16"), 1e12),
            _scaled(gpu.bandwidth, 1e9),
            _scaled(gpu.link_bandwidth, 1e9),
        ]
        for gpu in gpus
    ]
    return text_sheet(Sheet(header, rows, "lrrrrr", spare=(5, 4, 3)), width=width)


def gpu_details(gpu: Gpu) -> str:
    """Every figure of one GPU, under the name that it has in a GPU's file."""
    rows = [
        ["name", gpu.name],
        ["memory", format_bytes(gpu.memory, decimals=2)],
        ["capability", "{}.{}".format(*gpu.capability)],
        ["context", format_bytes(gpu.context)],
        *([f"peak_flops, {dtype}", _scaled(rate, 1e12, " TFLOP/s")] for dtype, rate in gpu.peak_flops.items()),
        ["bandwidth", _scaled(gpu.bandwidth, 1e9, " GB/s")],
        ["sms", str(gpu.sms or _ABSENT)],
        ["l2_cache", format_bytes(gpu.l2_cache) if gpu.l2_cache else _ABSENT],
        ["link_bandwidth", _scaled(gpu.link_bandwidth, 1e9, " GB/s")],
        ["watts", _scaled(gpu.watts, 1, " W")],
        *([f"efficiency, {name}", _scaled(gpu.efficiency.get(name), 0.01, "%")] for name in EFFICIENCIES),
        ["launch_us", _scaled(gpu.launch_us, 1, " us")],
    ]
    return text_sheet(Sheet(["", ""], rows, "ll"))


def _scaled(rate: float | None, unit: float, suffix: str = "") -> str:
    return _ABSENT if rate is None else f"{rate / unit:g}{suffix}"
