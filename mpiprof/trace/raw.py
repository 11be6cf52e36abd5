"""What a job leaves in its run directory before it is gathered. Times are the host's CLOCK_MONOTONIC."""

from __future__ import annotations

import time
from pathlib import Path

import msgspec

JOB = "job.json"  # in the run directory
CONTROL = "control"  # in the run directory: a file for each request to the running ranks
STOP_REQUEST = "stop"  # in CONTROL: close the tracer's window now, the job is about to be ended
RANK_STATE = "rank.json"  # this and the rest are in a rank's directory
PULSE = "pulse.json"
PROBE_LOG = "probe.jsonl"
WINDOW_OPEN = "window.open"  # exists while a tracer holds events that are not yet saved


def rank_dir(run_dir: Path, rank: int) -> Path:
    return run_dir / "ranks" / str(rank)


class Instant(msgspec.Struct, frozen=True):
    """One moment on both of a host's clocks."""

    monotonic_ns: int
    unix_ns: int

    @classmethod
    def now(cls) -> Instant:
        before, unix_ns, after = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
        return cls((before + after) // 2, unix_ns)


class Gpu(msgspec.Struct, frozen=True):
    token: str  # as CUDA_VISIBLE_DEVICES names it
    uuid: str | None = None
    index: int | None = None  # NVML's
    name: str | None = None


class RankState(msgspec.Struct, frozen=True, kw_only=True):
    """rank.json, which the supervisor writes when its rank starts and when it ends."""

    rank: int
    size: int
    local_rank: int = 0
    host: str
    clock_id: str  # equal for processes that read the same monotonic clock
    supervisor_pid: int
    pid: int | None = None
    command: list[str] = []
    gpus: list[Gpu] = []  # those bound to the rank
    used_gpus: list[Gpu] = []  # those on which its processes were seen
    cpus: list[int] = []
    threads: dict[str, int] = {}
    started: Instant
    ended: Instant | None = None
    exit_code: int | None = None
    stopped_by: str | None = None  # why it was ended from outside: a signal's name, or mpiprof's reason
    user_ns: int | None = None
    system_ns: int | None = None
    warnings: list[str] = []
