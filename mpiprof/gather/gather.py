"""Builds a run's tables and run.json from the raw files in its directory."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import msgspec

from mpiprof.errors import MpiprofError
from mpiprof.gather.convert import describe_rank, read_rank
from mpiprof.gather.failure import Failure, find_failure
from mpiprof.progress import tracked
from mpiprof.recorder import layout
from mpiprof.trace import raw
from mpiprof.trace.manifest import Clock, Manifest, RankInfo, write_manifest
from mpiprof.trace.store import StoredRun, open_run, write_rank

_MASK_HINT = (
    "This rank saw only its own GPU. If it failed because the script picks a GPU by local rank, use --bind-gpu none."
)


class NotOneJobError(MpiprofError):
    pass


@dataclass(frozen=True)
class _Gathered:
    info: RankInfo
    failure: Failure | None  # on the run's clock
    state: raw.RankState
    versions: dict[str, str]


def gather(run_dir: Path) -> StoredRun:
    job = raw.load(run_dir / raw.JOB, raw.Job)
    recorded = {int(path.name) for path in run_dir.glob("ranks/*") if path.name.isdecimal() and any(path.iterdir())}
    if job is None and not recorded:
        return open_run(run_dir)  # An imported run, or a bundle, has only its tables.
    states = {rank: raw.load(raw.rank_dir(run_dir, rank) / raw.RANK_STATE, raw.RankState) for rank in sorted(recorded)}
    job = job or _job_of(run_dir, [state for state in states.values() if state])
    _check_one_job(run_dir, job, sorted(recorded))
    ranks = [
        _gather_rank(run_dir, job, state or _stand_in(job, rank))
        for rank, state in tracked(states.items(), "Gathering")
    ]
    write_manifest(run_dir, _manifest(job, ranks))
    return open_run(run_dir)


def _job_of(run_dir: Path, states: list[raw.RankState]) -> raw.Job:
    if not states:
        raise MpiprofError(f"{run_dir} has no readable {raw.JOB} or {raw.RANK_STATE}.", "It cannot be gathered again.")
    first = min(states, key=lambda state: state.started.unix_ns)
    return raw.Job(
        command=first.command, size=first.size, host=first.host, clock_id=first.clock_id, started=first.started
    )


def _stand_in(job: raw.Job, rank: int) -> raw.RankState:
    warning = f"Its {raw.RANK_STATE} is missing or damaged, so its exit status is unknown and its host is assumed."
    return raw.RankState(
        rank=rank,
        size=job.size,
        host=job.host,
        clock_id="",
        supervisor_pid=0,
        started=job.started,
        warnings=[warning],
    )


def _check_one_job(run_dir: Path, job: raw.Job, ranks: list[int]) -> None:
    journals = (p.with_suffix(layout.EVENTS) for rank in ranks for p in layout.processes(raw.rank_dir(run_dir, rank)))
    sizes = [header.world_size for header in map(layout.read_header, journals) if header and header.world_size]
    if job.size > 1 and len(sizes) > 1 and set(sizes) == {1}:
        raise NotOneJobError(
            f"each of the {job.size} ranks ran alone, as a job of one: the launcher ({job.launcher}) does not belong "
            "to the MPI library that they loaded.",
            "Name that MPI's own mpiexec with --launcher PATH.",
        )


def _gather_rank(run_dir: Path, job: raw.Job, state: raw.RankState) -> _Gathered:
    directory = raw.rank_dir(run_dir, state.rank)
    if state.clock_id == job.clock_id:
        offset_ns, clock = -job.started.monotonic_ns, Clock("same host", 0)
    else:
        offset_ns = state.started.unix_ns - job.started.unix_ns - state.started.monotonic_ns
        clock = Clock("wall clock", None)
    info = describe_rank(directory, state)
    failure = find_failure(directory, state)
    if failure:
        failure = Failure(failure.time_ns + offset_ns, failure.message, failure.exit_code)
    hints = [_MASK_HINT] if failure and state.masked else []
    stopped = f"ended by {state.stopped_by}" if state.stopped_by and state.exit_code != 0 else None
    info = msgspec.structs.replace(
        info, clock=clock, failure=failure.message if failure else stopped, warnings=[*info.warnings, *hints]
    )
    versions = {name: text for note in raw.probe_notes(directory, "versions") for name, text in note.versions.items()}
    return _Gathered(write_rank(run_dir, info, read_rank(directory).moved(offset_ns)), failure, state, versions)


def _manifest(job: raw.Job, ranks: list[_Gathered]) -> Manifest:
    failures = {rank.info.rank: rank.failure for rank in ranks if rank.failure}
    first = min(failures, key=lambda rank: failures[rank].time_ns, default=None)
    exit_code = job.exit_code
    if (
        first is not None
        and job.ended
        and (not exit_code or any(rank.state.stopped_by == raw.DEADLOCK for rank in ranks))
    ):
        exit_code = failures[first].exit_code & 0xFF or exit_code
    absent = set(range(job.size)) - {rank.info.rank for rank in ranks}
    return Manifest(
        command=job.command,
        launcher=job.launcher,
        tracer=job.tracer,
        size=job.size,
        hosts=list(dict.fromkeys(rank.state.host for rank in ranks)),
        versions=job.versions | {name: text for rank in ranks for name, text in rank.versions.items()},
        origin_unix_ns=job.started.unix_ns,
        exit_code=exit_code,
        first_failed_rank=first,
        ranks=[rank.info for rank in ranks],
        missing_ranks=dict.fromkeys(sorted(absent), "it left no files: the launcher may never have started it"),
        warnings=job.warnings,
    )
