"""Keeps a capture's gather from overwriting the job's last one with older results."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from mpiprof.trace import raw

_LONGEST_WAIT_S = 600


@contextlib.contextmanager
def gathering(run_dir: Path) -> Iterator[None]:
    """Where there are no locks, or the holder is stuck, it goes ahead without one."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            (run_dir / raw.CONTROL).mkdir(exist_ok=True)
            file = held.enter_context((run_dir / raw.CONTROL / "gather.lock").open("ab"))
            deadline = time.monotonic() + _LONGEST_WAIT_S
            while not _lock(file.fileno()) and time.monotonic() < deadline:
                time.sleep(0.1)
        yield


def _lock(descriptor: int) -> bool:
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        return False
    return True
