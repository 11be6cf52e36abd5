"""Names for runs that were given none."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import time
from pathlib import Path

from mpiprof.errors import MpiprofError


def new_directory(command: list[str]) -> Path:
    base = f"mpiprof-{_script(command)}-{_scheduler_job() or time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path(f"{base}-{attempt}" if attempt > 1 else base) for attempt in itertools.count(1))
    return next(path for path in paths if not path.exists())


def agreed_directory(command: list[str]) -> Path:
    """One that every rank of a job that another has launched arrives at alone."""
    attempt = agreed_attempt()
    if not attempt:
        raise MpiprofError("the ranks of this job have no name in common for their run.", "Give them all -o RUN.")
    return Path(f"mpiprof-{_script(command)}-{attempt}")


def agreed_attempt() -> str:
    """The same on every rank, and different in another launch. Empty where the launcher tells nothing of the sort."""
    parts = [_scheduler_job()]
    if os.environ.get("SLURM_STEP_ID") and "MPI_LOCALRANKID" not in os.environ:
        parts.append(f"s{os.environ['SLURM_STEP_ID']}")
    names = ("OMPI_MCA_ess_base_jobid", "PMIX_NAMESPACE", "TORCHELASTIC_RUN_ID", "PALS_APID", "CLOUD_ML_JOB_ID")
    launch = [os.environ[name] for name in names if name in os.environ]
    for name in ("TF_CONFIG", "CLUSTER_SPEC"):
        if not launch and not any(parts) and os.environ.get(name):
            launch.append(json.dumps(json.loads(os.environ[name]).get("cluster"), sort_keys=True))
    if launch and not (len(parts) > 1 and "OMPI_COMM_WORLD_RANK" not in os.environ):
        parts.append(hashlib.blake2b(repr(launch).encode(), digest_size=4).hexdigest())
    return "-".join(filter(None, parts))


def _scheduler_job() -> str:
    """Each task of an array has a job number of its own; a requeued job keeps its number."""
    job = os.environ.get("SLURM_JOB_ID") or os.environ.get("PBS_JOBID", "").split(".")[0]
    restarts = os.environ.get("SLURM_RESTART_COUNT")
    return _plain(f"{job}-r{restarts}" if job and restarts else job)


def _script(command: list[str]) -> str:
    return _plain(Path(next((word for word in command if word.endswith((".py", ".sh"))), command[0])).stem)[:40]


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)
