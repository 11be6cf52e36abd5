"""The state of a rank's GPUs, and which GPUs it uses, from NVML. Without NVML there is nothing to read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from mpiprof.trace import counter_names as names
from mpiprof.trace import raw


class Gpus:
    """Watches the GPUs that are bound to the rank, and any other on which one of `pids()` turns up."""

    def __init__(self, bound: list[raw.Gpu], pids: Callable[[], set[int]]) -> None:
        self.used: list[raw.Gpu] = []
        self._bound = bound
        self._pids = pids
        self._started = False
        self._nvml: Any = None
        self._unused: dict[raw.Gpu, Any] = {}
        self._watched: dict[int | None, Any] = {}

    def start(self) -> None:
        """Apart from construction, because waking a driver can take seconds."""
        if self._started:
            return
        self._started = True
        import pynvml

        self._nvml = pynvml
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            for index in range(pynvml.nvmlDeviceGetCount()):
                with contextlib.suppress(pynvml.NVMLError):  # A scheduler may deny the job some of them.
                    self._add(index)

    def find_used(self) -> tuple[dict[str, float], dict[str, float]]:
        for gpu, handle in list(self._unused.items()):
            with contextlib.suppress(self._nvml.NVMLError):
                running = {process.pid for process in self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)}
                if running & self._pids():
                    self.used = [*self.used, gpu]
                    self._watched[gpu.index] = self._unused.pop(gpu)
        return {}, {}

    def read(self) -> tuple[dict[str, float], dict[str, float]]:
        return {}, {
            f"{name}{names.GPU_SEPARATOR}{index}": value
            for index, handle in self._watched.items()
            for name, value in self._levels(handle).items()
        }

    def _add(self, index: int) -> None:
        handle = self._nvml.nvmlDeviceGetHandleByIndex(index)
        uuid = self._nvml.nvmlDeviceGetUUID(handle)
        token = next((gpu.token for gpu in self._bound if _names_gpu(gpu, index, uuid)), None)
        self._unused[raw.Gpu(token or uuid, uuid, index, self._nvml.nvmlDeviceGetName(handle))] = handle
        if token:
            self._watched[index] = handle

    def _levels(self, handle: Any) -> dict[str, float]:
        """Those that this GPU and driver support."""
        nvml = self._nvml
        queries: dict[str, Callable[[], float]] = {
            names.GPU_USE: lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu,
            names.GPU_POWER: lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
            names.GPU_TEMPERATURE: lambda: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU),
            names.GPU_SM_CLOCK: lambda: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM),
            names.GPU_MEMORY_CLOCK: lambda: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_MEM),
            names.GPU_THROTTLE: lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
        }
        levels = {}
        for name, query in queries.items():
            with contextlib.suppress(nvml.NVMLError):
                levels[name] = query()
        with contextlib.suppress(nvml.NVMLError):
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            levels |= {names.GPU_MEMORY: memory.used, names.GPU_MEMORY_TOTAL: memory.total}
        return levels


def _names_gpu(gpu: raw.Gpu, index: int, uuid: str) -> bool:
    """A bare number in `token` is not enough: CUDA and NVML need not number GPUs alike."""
    if gpu.uuid:
        return gpu.uuid == uuid
    return gpu.index == index or (gpu.token.startswith("GPU-") and uuid.startswith(gpu.token))
