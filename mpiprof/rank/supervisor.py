"""Runs in place of a rank: binds it, starts its command, watches it, and ends as it ended."""

from __future__ import annotations

import os
import socket
import sys
from pathlib import Path
from typing import NoReturn

from mpiprof.rank import hardware
from mpiprof.rank.binding import Binding, bind
from mpiprof.rank.child import Child, end_like, shell_status
from mpiprof.rank.environment import THREAD_VARIABLES, inherited_environment, recording_environment
from mpiprof.rank.identity import Identity, identify
from mpiprof.rank.monitor import Monitor, announce_failure, own_failure
from mpiprof.rank.settings import Settings
from mpiprof.rank.state_file import StateFile
from mpiprof.rank.tracers import command_status, under_tracer
from mpiprof.trace import raw

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell's


def supervise(settings: Settings) -> NoReturn:
    environment = inherited_environment() | settings.environment
    state, cpus, command = None, None, settings.command
    try:
        identity = identify(environment)
        if identity is None:
            raise LookupError("its launcher set no rank variable that mpiprof knows")
        bindings = bind(settings, identity.local_size, environment, hardware.find_gpus(), hardware.find_cores())
        binding = bindings[identity.local_rank]
        directory = raw.rank_dir(Path(settings.run_dir), identity.rank)
        environment = recording_environment(environment, settings, identity, binding, directory)
        cpus = binding.cpus
        directory.mkdir(parents=True, exist_ok=True)
        command, environment = under_tracer(settings, identity, directory, command, environment)
        state = StateFile(directory, _first_state(settings, identity, binding, environment))
    except Exception as error:
        print(f"mpiprof: a rank on {socket.gethostname()} runs unrecorded: {error}", file=sys.stderr)
    try:
        child = Child(command, environment, cpus)
    except OSError as error:
        message = f"cannot start {settings.command[0]} on {socket.gethostname()}: {error.strerror}."
        print(f"mpiprof: {message}", file=sys.stderr)
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        if state:
            state.update(ended=raw.Instant.now(), exit_code=status, warnings=raw.printable([message]))
        end_like(status)
    end_like(_watch(settings, state, child) if state else child.wait(lambda _: None)[0])


def _first_state(
    settings: Settings, identity: Identity, binding: Binding, environment: dict[str, str]
) -> raw.RankState:
    return raw.RankState(
        rank=identity.rank,
        size=identity.size,
        local_rank=identity.local_rank,
        host=socket.gethostname(),
        clock_id=raw.clock_id(),
        supervisor_pid=os.getpid(),
        command=raw.printable(settings.command),
        gpus=binding.gpus,
        listed_gpus=binding.listed,
        masked=binding.masked,
        cpus=binding.cpus or sorted(os.sched_getaffinity(0)),
        threads={name: int(environment[name]) for name in THREAD_VARIABLES if environment.get(name, "").isdecimal()},
        started=raw.Instant.now(),
    )


def _watch(settings: Settings, state: StateFile, child: Child) -> int:
    state.update(pid=child.pid)
    monitor = None
    try:
        monitor = Monitor(settings, state, child)
        monitor.start()
    except Exception as error:
        state.warn(f"Resources were not sampled: {error!r}")
    status, usage = child.wait(lambda number: state.note_stop(number.name))
    status = command_status(state.directory, status)
    if state.now.stopped_by == raw.DEADLOCK and (failure := own_failure(state.directory)):
        status = failure.exit_code & 0xFF or 1
    state.update(
        ended=raw.Instant.now(),
        exit_code=shell_status(status),
        user_ns=round(usage.ru_utime * 1e9),
        system_ns=round(usage.ru_stime * 1e9),
    )
    if monitor:
        monitor.stop()
    if status:
        announce_failure(Path(settings.run_dir))
    return status
