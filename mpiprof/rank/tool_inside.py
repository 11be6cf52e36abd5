"""What an NVIDIA tool is given to run. It starts the real command, with the tool's variables and the job's own
descriptors, and reports how that ended."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from mpiprof.rank.child import on_parent_death
from mpiprof.rank.nvidia_tools import LOG, START_SECONDS
from mpiprof.rank.tool_link import RELAYED, Link, given_environment

_INJECTION, _NEXT_TOOL = "NVTX_INJECTION64_PATH", "MPIPROF_NEXT_NVTX_TOOL"
_MOST_DESCRIPTORS = 253  # in one message
_NOT_EXECUTABLE = 126
_BROADCAST_S = 0.03
_SILENT_REPORT_S, _SILENT_WINDOW_S = 120, 1


def run(descriptor: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
    ours, theirs = socket.socketpair()
    with socket.socket(fileno=descriptor) as through_tool, theirs:
        socket.send_fds(through_tool, [b"."], [theirs.fileno()])
    received = socket.recv_fds(ours, 1, _MOST_DESCRIPTORS)[1]
    link = Link(ours)
    plan = link.receive()
    if plan is None:
        os._exit(0)
    environment = _command_environment(plan)
    close_window = None
    with contextlib.suppress(OSError, LookupError):  # Without a recorder there is no window, but there is a job.
        close_window = _open_window(plan) if plan["tool"] == "nsys" and not plan["has_probe"] else None
    pid = _start(plan, environment, received)
    link.send(pid)
    threading.Thread(target=_pass_signals_on, args=(link, pid), daemon=True).start()
    timer = threading.Timer(START_SECONDS, close_window or int)
    timer.start()
    link.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    timer.cancel()
    timer.join()
    if close_window:
        close_window()
    if any(word.endswith("::async") for word in plan["words"]):
        _await_reports(Path(plan["directory"], LOG), Path(plan["output"]))
    sys.exit(0)


def _await_reports(log: Path, output: Path) -> None:
    """nsys ends with this process, and drops the report that it was writing meanwhile."""
    said, said_at = b"", time.monotonic()
    with contextlib.suppress(OSError):
        while True:
            if (now_said := log.read_bytes()) != said:
                said, said_at = now_said, time.monotonic()
            started, ended = said.count(b"range started"), said.count(b"range ended")
            # It says so late that a report is done. But it removes the report's raw stream at once.
            streams_gone = sum(not os.path.exists(path) for path in re.findall(rb"Generating '(.+?)'", said))
            saved = min(streams_gone, len(list(output.glob("timeline.*"))))
            # A window that the command left open is saved only after this process has ended.
            patience_s = _SILENT_REPORT_S if ended > saved else _SILENT_WINDOW_S
            if saved >= started or time.monotonic() - said_at > patience_s:
                return
            time.sleep(0.05)


def _command_environment(plan: dict[str, Any]) -> dict[str, str]:
    from_tool, held = given_environment(), plan["held"]
    environment: dict[str, str] = from_tool | held
    for name in ("LD_PRELOAD", "PYTHONPATH"):
        if name in held and from_tool.get(name):
            environment[name] = f"{held[name]}:{from_tool[name]}"
    if _INJECTION in from_tool:
        environment[_INJECTION] = from_tool[_INJECTION]  # The recorder takes it back, and passes each range on.
    if plan["tool"] == "nvprof" and not plan["has_probe"]:
        environment["MPIPROF_NVPROF_SECONDS"] = str(START_SECONDS)
    return environment


def _open_window(plan: dict[str, Any]) -> Callable[[], None] | None:
    """Starts nsys's capture for a program that has no probe to do it. Returns what ends it."""
    recorder = json.loads(plan["held"]["MPIPROF_PROBE"])["recorder"]
    if not recorder or _INJECTION not in os.environ:
        return None
    os.environ[_NEXT_TOOL] = os.environ[_INJECTION]
    library = ctypes.CDLL(recorder)
    library.mpiprof_range_start.restype = ctypes.c_uint64
    still_open = [ctypes.c_uint64(library.mpiprof_range_start(b"tracer window"))]

    def close() -> None:
        while still_open:
            library.mpiprof_range_end(still_open.pop())

    return close


def _start(plan: dict[str, Any], environment: dict[str, str], received: list[int]) -> int:
    numbers = plan["descriptors"]
    out_of_the_way = [fcntl.fcntl(one, fcntl.F_DUPFD_CLOEXEC, max([2, *numbers]) + 1) for one in received]
    for one in received:
        os.close(one)
    die_with_us = on_parent_death(signal.SIGKILL)
    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        for one in out_of_the_way:
            os.close(one)
        return pid
    try:
        die_with_us()
        os.setpgid(0, 0)
        for one, number in zip(out_of_the_way, numbers, strict=True):
            os.dup2(one, number)
        for number in set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_IGN if number in plan["ignored"] else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, plan["blocked"])
        os.execvpe(plan["command"][0], plan["command"], environment)
    except OSError as error:
        os.write(2, os.fsencode(f"mpiprof: cannot start {plan['command'][0]}: {error.strerror}.\n"))
    finally:
        os._exit(_NOT_EXECUTABLE)


def _pass_signals_on(link: Link, pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        while (number := link.receive()) is not None:
            time.sleep(_BROADCAST_S)
            # Slurm signals every process of a step. If this one has the signal, so has the command.
            if not signal.sigtimedwait({number}, 0):
                os.killpg(pid, number)
        os.killpg(pid, signal.SIGKILL)  # The rank was killed.
