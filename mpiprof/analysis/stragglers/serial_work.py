"""A rank that has no more work than the others, but does it while they all wait: a master, or a parameter server."""

from __future__ import annotations

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import first_to_last
from mpiprof.analysis.stragglers import pricing
from mpiprof.analysis.stragglers.lateness import STEADY, Delay, pattern_of


def serial_work(job: Job) -> Delay | None:
    """All of such a rank's own time is a delay. Of two ranks that take turns, neither is more at fault."""
    times, rows, judged = job.times, job.scope.rows, job.scope.judged
    if len(rows) < 3 or job.is_pipeline or job.overlapped[judged].any() or judged.sum() < thresholds.ENOUGH_PERIODS:
        return None
    # The rank that the others wait for most may only be passing a delay on, which the replay will show.
    awaited = (times.inflicted - times.worst_inflicted) / (len(rows) - 2) * judged
    first, second = rows[np.argsort(-awaited[rows].sum(axis=1))[:2]]
    least = thresholds.STEADY_WAIT_SHARE
    if job.share(awaited[first].sum(), judged) < least or not job.replay_fits:
        return None
    saving_ns = _saving_ns(job, first)
    if job.share(saving_ns, judged) < least or _saving_ns(job, second) > thresholds.MOST * saving_ns:
        return None
    own = job.own[first] * judged
    late = own >= thresholds.MOST * np.average(own, weights=own)  # the periods that hold its work
    if (pattern := pattern_of(late, judged)) == STEADY:
        late = judged & first_to_last(late)
    return Delay(pattern, np.array([first]), late[None], (own * late)[None], is_serial=True)


def _saving_ns(job: Job, row: int) -> float:
    """Of the work that is left once it is no busier than the others, with work or with transfers."""
    rows, busy = job.scope.rows, job.times.length - job.times.held
    extra, whole = np.zeros((2, *job.own.shape))
    whole[row] = job.own[row] * job.scope.judged
    extra[row] = np.clip(busy[row] - busy[rows[rows != row]].min(axis=0), 0, whole[row])
    return pricing.saving(job, extra - whole, -extra) or 0
