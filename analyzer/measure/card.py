"""What a GPU says of itself, and the datasheet figures that follow from that."""

from __future__ import annotations

import math
import subprocess
from contextlib import suppress
from typing import NamedTuple

import torch

# Dense FLOPs that one multiprocessor does in a cycle: in float32, and in half precision with float32 sums.
_PER_CYCLE = {
    **dict.fromkeys(((5, 0), (5, 2), (6, 1)), (256, 0)),
    (6, 0): (128, 256),
    **dict.fromkeys(((7, 0), (7, 5)), (128, 1024)),
    (8, 0): (128, 2048),
    **dict.fromkeys(((8, 6), (8, 9), (12, 0)), (256, 1024)),
    (9, 0): (256, 4096),
    **dict.fromkeys(((10, 0), (10, 3)), (256, 8192)),
}
_LEAST_HERTZ = 10**8  # below this, the driver has not told a clock
_QUERY = "enforced.power.limit,memory.used,utilization.gpu,clocks.max.sm"
_PATIENCE_SECONDS = 10


class Card(NamedTuple):
    """A figure is None where neither torch nor nvidia-smi tells it."""

    name: str
    memory: int
    capability: tuple[int, int]
    sms: int
    l2_cache: int | None = None
    hertz: float | None = None  # the multiprocessors' highest clock
    bandwidth: float | None = None  # bytes/s, from the memory's clock and bus
    watts: float | None = None
    held: int | None = None  # bytes in use when it was asked
    load: float | None = None  # the share of the time that a kernel ran, just before


def read_card(device: torch.device) -> Card:
    """It makes no CUDA context, so in a new process ``held`` is what other programs hold."""
    found = torch.cuda.get_device_properties(device)
    watts, mebibytes, percent, megahertz = _ask_nvidia_smi(f"GPU-{getattr(found, 'uuid', '')}")
    hertz = 1e3 * getattr(found, "clock_rate", 0) or 1e6 * (megahertz or 0)  # older releases have no clocks
    memory_hertz, bus_bits = 1e3 * getattr(found, "memory_clock_rate", 0), getattr(found, "memory_bus_width", 0)
    return Card(
        found.name,
        found.total_memory,
        (found.major, found.minor),
        found.multi_processor_count,
        getattr(found, "L2_cache_size", 0) or None,
        hertz if hertz >= _LEAST_HERTZ else None,
        2 * memory_hertz * bus_bits / 8 if memory_hertz >= _LEAST_HERTZ and bus_bits else None,  # twice a cycle
        watts or None,
        None if mebibytes is None else int(mebibytes * 2**20),
        None if percent is None else percent / 100,
    )


def _ask_nvidia_smi(uuid: str) -> list[float | None]:
    """By its UUID, since nvidia-smi numbers the GPUs otherwise than CUDA does."""
    command = ["nvidia-smi", f"--id={uuid}", f"--query-gpu={_QUERY}", "--format=csv,noheader,nounits"]
    answers: list[str] = []
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_PATIENCE_SECONDS)
        answers = done.stdout.split(",")
    count = _QUERY.count(",") + 1
    return list(map(_number, answers)) if len(answers) == count else [None] * count


def _number(text: str) -> float | None:
    """nvidia-smi writes "[N/A]" for what a card does not tell."""
    with suppress(ValueError):
        return number if 0 <= (number := float(text)) < math.inf else None
    return None


def derived_peaks(card: Card) -> dict[str, float]:
    """Multiprocessors x clock x FLOPs a cycle. It is empty for an architecture or a clock that is not known."""
    if card.hertz is None or card.capability not in _PER_CYCLE or torch.version.hip:  # AMD's numbers mean other things
        return {}
    float32, full_rate = _PER_CYCLE[card.capability]
    if "GTX" in card.name or " MX" in card.name:  # no tensor cores, whatever the architecture
        full_rate = 0
    half = full_rate // 2 if "GeForce" in card.name else full_rate  # these sum in float32 at half the rate
    per_cycle = {
        "float32": float32,
        "float16": half,
        "bfloat16": half * (card.capability >= (8, 0)),
        "tf32": half // 2 * (card.capability >= (8, 0)),
        "float8": 2 * half * (card.capability >= (8, 9)),
        "int8": 2 * full_rate * (card.capability >= (7, 5) and card.capability != (10, 3)),
    }
    return {dtype: card.sms * card.hertz * flops for dtype, flops in per_cycle.items() if flops}
