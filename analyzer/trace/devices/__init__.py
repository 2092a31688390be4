"""What differs by device. The rest of the tracer asks a ``Device``, and never tests a device's type itself."""

from __future__ import annotations

from analyzer.trace.devices.base import Device
from analyzer.trace.devices.cpu import Cpu
from analyzer.trace.devices.cuda import Cuda
from analyzer.trace.devices.mps import Mps

DEVICES: dict[str, Device] = {"cpu": Cpu(), "cuda": Cuda(), "mps": Mps()}
_ANY_OTHER = Device()


def device_named(device_type: str) -> Device:
    return DEVICES.get(device_type, _ANY_OTHER)
