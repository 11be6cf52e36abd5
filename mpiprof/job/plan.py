"""Works out everything about a launch, and refuses a bad one, before anything starts."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from mpiprof import recorder
from mpiprof.doctor.before_launch import launch_warnings
from mpiprof.errors import MpiprofError
from mpiprof.job import program
from mpiprof.job.request import Request
from mpiprof.job.tracer_plan import settle_tracer
from mpiprof.launchers.base import Launcher, Placement
from mpiprof.launchers.find import find_launcher
from mpiprof.rank import hardware
from mpiprof.rank.binding import Binding, bind
from mpiprof.rank.settings import DEFAULT_MAX_BYTES, Settings, supervisor_command
from mpiprof.trace.selection import format_ranks

_LEAST_BYTES_A_RANK = 2**20


@dataclass(frozen=True)
class Plan:
    run_dir: Path
    size: int
    launcher: Launcher
    command: list[str]
    environment: dict[str, str]  # to add to the launcher's
    settings: Settings
    bindings: list[Binding]
    warnings: list[str]
    request: Request


def plan_job(request: Request) -> Plan:
    if sys.platform != "linux":
        raise MpiprofError("jobs can be recorded only on Linux.", "Runs can be read anywhere.")
    command = program.rank_command(request.command)
    if request.size is None:
        raise MpiprofError("how many ranks?", f"Say `mpiprof -np 2 {shlex.join(request.command)}`.")
    size = request.size
    if request.trace_ranks and request.trace_ranks[-1] >= size:
        raise MpiprofError(f"--trace-ranks names rank {request.trace_ranks[-1]}.", f"The last rank is {size - 1}.")
    values, forwarded = _exports(request.exports)
    launcher = find_launcher(request.launcher, command)
    launch = launcher.launch(launcher.path, Placement(size, forwarded, request.launcher_arguments))
    run_dir = request.output or _new_directory(program.short_name(command))
    others_bind = launch.binds_cpus or program.binds_own_cpus(command)
    settings = Settings(
        command=command,
        run_dir=str(run_dir.absolute()),
        environment=values,
        gpus=request.gpus,
        gpus_per_rank=request.gpus_per_rank,
        bind_gpu=request.bind_gpu,
        bind_cpu=request.bind_cpu or ("none" if others_bind else "auto"),
        tracer=request.tracer,
        steps=request.steps,
        trace_ranks=request.trace_ranks,
        metrics=request.metrics,
        capture_on_slow=request.capture_on_slow,
        max_bytes=_bytes_a_rank(request.max_bytes, size),
    )
    settings, tracer_warnings = settle_tracer(settings, size)
    bindings = bind(settings, size, os.environ | values, hardware.find_gpus(), hardware.find_cores())
    warnings = [*_warnings(settings, bindings), *tracer_warnings, *launch_warnings(settings)]
    words = [*launch.words, *supervisor_command(settings)]
    return Plan(run_dir, size, launcher, words, launch.environment, settings, bindings, warnings, request)


def describe(plan: Plan) -> str:
    """For --dry-run."""
    assignments = [f"{name}={shlex.quote(value)}" for name, value in plan.environment.items()]
    lines = [
        " ".join([*assignments, shlex.join(plan.command)]),
        f"The last words are the supervisor's settings, packed. Each rank runs: {shlex.join(plan.settings.command)}",
    ]
    for rank, binding in enumerate(plan.bindings):
        gpus = ",".join(gpu.token for gpu in binding.gpus)
        gpu = f"GPU {gpus}" if gpus else "GPU left to the script" if binding.listed else "no GPU"
        visible = "" if binding.visible is None else f" (CUDA_VISIBLE_DEVICES={binding.visible})"
        cpus = f"CPUs {format_ranks(binding.cpus)}" if binding.cpus else "CPUs left as they are"
        lines.append(f"rank {rank}: {gpu}{visible}, {cpus}")
    return "\n".join(lines)


def _exports(exports: list[str]) -> tuple[dict[str, str], list[str]]:
    """The values given, and the names whose values must stay out of command lines."""
    values, names = {}, []
    for export in exports:
        name, has_value, value = export.partition("=")
        if not re.fullmatch(r"[A-Za-z_][\w.]*", name):
            raise MpiprofError(f"-x {export!r} names no variable.", "Write -x NAME or -x NAME=VALUE.")
        if has_value:
            values[name] = value
        elif name in os.environ:
            names.append(name)
    return values, names


def _new_directory(name: str) -> Path:
    base = f"mpiprof-{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path(f"{base}-{attempt}" if attempt > 1 else base) for attempt in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _bytes_a_rank(max_bytes: int | None, size: int) -> int:
    if max_bytes is None:
        return DEFAULT_MAX_BYTES
    if max_bytes < size * _LEAST_BYTES_A_RANK:
        raise MpiprofError(f"--max-size is too small for {size} ranks.", f"Give at least {size}M.")
    return max_bytes // size


def _warnings(settings: Settings, bindings: list[Binding]) -> list[str]:
    warnings = []
    gpus, wanted = len(bindings[0].listed), len(bindings) * (settings.gpus_per_rank or 1)
    if 0 < gpus < wanted:
        warnings.append(
            f"More ranks than GPUs: {len(bindings)} ranks want {wanted} GPUs and there "
            f"{'is 1 GPU' if gpus == 1 else f'are {gpus} GPUs'}, so some ranks will share one, which NCCL refuses."
        )
    if settings.gpus and gpus < len(settings.gpus):
        warnings.append(f"This host has no GPU {settings.gpus[gpus]}; CUDA ignores it and the rest of --gpus.")
    if not recorder.LIBRARY.exists():
        warnings.append(
            "The recorder was not built, so MPI calls, NVTX ranges and steps will be missing. "
            "Install a C compiler, then install mpiprof again."
        )
    return warnings
