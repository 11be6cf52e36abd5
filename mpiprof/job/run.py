"""A whole run: launch, wait, gather."""

from __future__ import annotations

import contextlib
import importlib
import os
import platform
import signal
import socket
from dataclasses import dataclass

import msgspec

from mpiprof import __version__
from mpiprof.errors import MpiprofError
from mpiprof.job.launch import launch
from mpiprof.job.plan import Plan
from mpiprof.trace import raw
from mpiprof.trace.claim import claim_directory
from mpiprof.trace.files import write_json
from mpiprof.trace.manifest import Manifest, write_manifest

_GATHER_FAILED = 2


@dataclass(frozen=True)
class Outcome:
    status: int
    summary: str = ""
    problem: str = ""


def run_job(plan: Plan, force: bool) -> Outcome:
    claim_directory(plan.run_dir, force)
    job = raw.Job(
        command=raw.printable(plan.settings.command),
        launcher=plan.launcher.name,
        tracer=plan.settings.tracer,
        size=plan.size,
        host=socket.gethostname(),
        clock_id=raw.clock_id(),
        pid=os.getpid(),
        started=raw.Instant.now(),
        versions={
            "mpiprof": __version__,
            "python": platform.python_version(),
            plan.launcher.name: plan.launcher.version,
        },
        warnings=plan.warnings,
    )
    write_json(plan.run_dir / raw.JOB, job)
    write_manifest(plan.run_dir, Manifest(command=job.command, launcher=job.launcher, size=job.size))
    status = launch(plan.command, plan.environment, plan.run_dir, meanwhile=_load_gather)
    with contextlib.suppress(OSError):
        write_json(plan.run_dir / raw.JOB, msgspec.structs.replace(job, ended=raw.Instant.now(), exit_code=status))
    return _gather(plan, status)


def _load_gather() -> None:
    """Importing NumPy and Polars takes as long as a small job's gather."""
    handler = signal.getsignal(signal.SIGINT)
    with contextlib.suppress(Exception):  # It must not end the job; the gather will meet it again.
        importlib.import_module("mpiprof.gather.gather")
        importlib.import_module("mpiprof.gather.outputs")
    signal.signal(signal.SIGINT, handler)  # Polars puts in its own.


def _gather(plan: Plan, status: int) -> Outcome:
    from mpiprof.gather.gather import NotOneJobError, gather
    from mpiprof.gather.outputs import write_outputs

    try:
        run = gather(plan.run_dir)
        return Outcome(run.manifest.exit_code or status, summary=write_outputs(run))
    except NotOneJobError as error:
        return Outcome(status or _GATHER_FAILED, problem=str(error))
    except Exception as error:
        # The job's own status is what its caller acts on.
        reason = error if isinstance(error, MpiprofError | OSError) else repr(error)
        return Outcome(status, problem=f"the gather failed: {reason} `mpiprof gather {plan.run_dir}` tries again.")
