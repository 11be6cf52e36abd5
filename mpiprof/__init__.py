"""mpiprof profiles multi-GPU MPI jobs. `step`, `range` and `open` are its whole Python interface."""

from __future__ import annotations

import contextlib
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every start of the command line.
if TYPE_CHECKING:
    from collections.abc import Iterator

    from mpiprof.trace.run import Run

__version__ = "0.1.0"
__all__ = ["open", "range", "step"]

_PROBE = "_mpiprof_probe.api"


@contextlib.contextmanager
def step() -> Iterator[None]:
    """Mark one training step. Does nothing outside a run."""
    probe = sys.modules.get(_PROBE)
    with probe.step() if probe else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def range(name: str) -> Iterator[None]:
    """Mark a named stretch of this thread's time. Does nothing outside a run."""
    probe = sys.modules.get(_PROBE)
    with probe.named_range(name) if probe else contextlib.nullcontext():
        yield


def open(path: str | os.PathLike[str]) -> Run:
    """Open a run directory or a bundle, for its `events`, `counters` and `ranks` tables."""
    from mpiprof.trace.run import Run

    return Run(path)
