"""The cores and GPUs of this host."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

_MASK_BITS = 64


@dataclass(frozen=True)
class Device:
    index: int
    uuid: str
    name: str
    near_cpus: frozenset[int] = frozenset()


def find_cores() -> list[tuple[int, ...]]:
    """The CPUs that this process may use, those of one core together."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return [tuple(cpus) for cpus in cores.values()]


def find_gpus() -> list[Device]:
    """Those that NVML shows this process; none without a driver."""
    import pynvml

    devices = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # A scheduler may deny the job some of them.
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                masks: list[int] = []
                with contextlib.suppress(pynvml.NVMLError):
                    masks = list(pynvml.nvmlDeviceGetCpuAffinity(handle, (os.cpu_count() or 1) // _MASK_BITS + 1))
                near = (
                    cpu for cpu in range(len(masks) * _MASK_BITS) if masks[cpu // _MASK_BITS] >> cpu % _MASK_BITS & 1
                )
                uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
                devices.append(Device(index, uuid, name, frozenset(near)))
    return devices
