"""Chooses the ranks of a large run that are worth reading whole."""

from __future__ import annotations

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.job import Job, read_job
from mpiprof.analysis.model.large_job import read_large_job
from mpiprof.analysis.stragglers.detection import stragglers_of
from mpiprof.progress import tracked
from mpiprof.trace.overview import Overview
from mpiprof.trace.store import StoredRun


def job_of(run: StoredRun) -> Job:
    run = focused(run)
    return read_large_job(run, run.overview) if run.overview else read_job(run)


def focused(run: StoredRun, most_ranks: int = thresholds.MOST_RANKS_READ) -> StoredRun:
    """A small run as it is. So is one without steps, which has no summaries."""
    stepping = [rank for rank in run.ranks if run.paths("steps", [rank])] if len(run.ranks) > most_ranks else []
    if run.overview or not stepping or 2 * len(stepping) < len(run.ranks):
        return run
    overview = Overview.like(run.step_rows(stepping[0]), run.ranks, None)
    for row, rank in enumerate(tracked(run.ranks, "Reading the summaries")):
        overview.enter(row, run.step_rows(rank))
    return run.with_only(ranks_that_matter(run, overview), overview)


def ranks_that_matter(run: StoredRun, overview: Overview) -> set[int]:
    """The first, the one that failed, the worst of each straggler's, and a few middling ones to compare them with."""
    job = read_large_job(run.with_only((), overview), overview)
    late = [straggler.delay for straggler in stragglers_of(job)]
    worst = [int(delay.rows[(delay.amount * delay.late).sum(axis=1).argmax()]) for delay in late]
    rows = job.scope.rows
    ordered = rows[np.argsort(job.own[rows][:, job.scope.judged].sum(axis=1))]
    middling = ordered[max((len(ordered) - thresholds.PEERS_READ) // 2, 0) :][: thresholds.PEERS_READ]
    chosen = {int(job.times.ranks[row]) for row in (0, *rows[:1], *worst, *middling)}
    return chosen | {rank for rank in run.ranks if rank == run.manifest.first_failed_rank}
