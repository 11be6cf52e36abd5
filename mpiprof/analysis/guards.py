"""The last guards: signs that ranks lose time to each other, though no finding says why."""

from __future__ import annotations

from collections import Counter

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.blame import lower_median
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import Floats

CANNOT_TELL = "mpiprof cannot tell whether a rank holds the others up"


def doubt(job: Job) -> str | None:
    """Why the verdict cannot be "clear", if there is a reason."""
    return _waits_for_one(job) or _all_wait(job) or _wait_unrecorded(job) or _all_blocked(job)


def _waits_for_one(job: Job) -> str | None:
    """Asks only who came last."""
    times, rows, judged = job.times, job.scope.rows, job.scope.judged
    awaited = np.maximum(job.caused, times.inflicted - times.held * (len(rows) - 1))
    # A master with little work of its own has nothing to do but wait for its workers.
    own = job.own[rows][:, judged].sum(axis=1)
    idle = rows[own < thresholds.MOST * lower_median(own[:, None])]
    awaited = (awaited - times.held[idle].sum(axis=0)).clip(0) / (len(rows) - len(idle) - 1)
    waits, length = (awaited * _exposed(job))[rows][:, judged], np.maximum(times.length[rows][:, judged], 1)
    steady = np.quantile(waits / length, 0.25, axis=1)
    # Waits that began midway, or come and go, count as far as they fall on one rank more than on the others.
    in_all = waits.sum(axis=1) / length.sum(axis=1)
    shares = np.maximum(steady, in_all - lower_median(in_all[:, None]))
    if shares.max() < thresholds.STEADY_WAIT_SHARE:
        return None
    how = "steadily" if steady[shares.argmax()] >= thresholds.STEADY_WAIT_SHARE else "often"
    return (
        f"mpiprof cannot tell what it costs, but rank {times.ranks[rows[shares.argmax()]]} is {how} the last to "
        f"arrive: the others wait for it for {shares.max():.0%} of {job.basis} or more."
    )


def _all_wait(job: Job) -> str | None:
    """Ranks with equal work lose time all the same if they do it one after another."""
    judged = job.scope.judged
    share = job.share((job.times.held * _exposed(job))[job.scope.rows][:, judged].sum(axis=1).min(), judged)
    if share < thresholds.STEADY_WAIT_SHARE:
        return None
    return (
        "mpiprof cannot tell what a fix would save, but the ranks take turns: each waits for others for "
        f"{share:.0%} of {job.basis} or more. The timeline's critical path shows whose turn it is."
    )


def _wait_unrecorded(job: Job) -> str | None:
    """Ranks that meet in some way that is not recorded all have the same own time. But the one that they wait for is
    not asleep where they are."""
    sampled = {row: sleeps for row in job.scope.rows.tolist() if (sleeps := job.facts[row].sleeps)}
    sleepers = Counter(line for sleeps in sampled.values() for line in sleeps.shares)
    lines = sorted((line for line, ranks in sleepers.items() if 2 * ranks >= len(sampled)), key=str)
    if len(sampled) < 2 or not lines:
        return None
    rows = np.array(list(sampled))
    shares = np.array([[sleeps.shares.get(line, 0) for line in lines] for sleeps in sampled.values()])
    counts = np.array([[sleeps.samples] for sleeps in sampled.values()])
    own = (job.own[rows] * job.scope.judged).sum(axis=1) / max(job.elapsed(job.times.length, job.scope.judged), 1)
    usual, usual_own = (np.quantile(each, 0.5, axis=0, method="higher") for each in (shares, own))
    # A rank that spends the difference in recorded waits is only quicker.
    lacking = usual - shares - (usual_own - own).clip(0)[:, None]
    use = job.times.gpu_use[rows][:, job.scope.judged]
    if np.isfinite(use).any():  # They may only be waiting for their own GPUs, for as long as those are busy.
        lacking = np.minimum(lacking, 1 - np.nanmean(use))
    sigmas = lacking / np.sqrt((usual * (1 - usual) + shares * (1 - shares) + 1 / counts) / counts)
    sigmas[lacking < thresholds.STEADY_WAIT_SHARE] = 0
    row, line = np.unravel_index(sigmas.argmax(), sigmas.shape)
    if sigmas[row, line] < np.sqrt(2 * np.log(sigmas.size / thresholds.CHANCE)):
        return None
    return (
        f"{CANNOT_TELL}: rank {job.times.ranks[rows[row]]} sleeps or waits in {lines[line]} for "
        f"{shares[row, line]:.0%} of the loop, and the others for {usual[line]:.0%}. They may be waiting for it there, "
        "in some way that mpiprof does not record."
    )


def _all_blocked(job: Job) -> str | None:
    """Summaries show no link that was always slow, nor a slow rank whose stage has less work than the others."""
    judged = job.scope.judged
    most = thresholds.STEADY_WAIT_SHARE if job.may_have_stages else thresholds.TRANSFER_BOUND_SHARE
    if not job.run.overview or (share := job.share(job.least_blocked[judged].sum(), judged)) < most:
        return None
    return (
        f"{CANNOT_TELL}: none stands out by its work, but all are in communication for {share:.0%} of {job.basis} or "
        f"more. The summaries do not show whether a {'stage or a ' * job.may_have_stages}link is why."
    )


def _exposed(job: Job) -> Floats:
    """In each period, the share of the ranks' waits that no GPU computes through. Where no kernels show that, they are
    taken to hide as much time in a step as they usually do in the window."""
    times, rows = job.times, job.scope.rows
    held, steps = np.maximum(times.held[rows].sum(axis=0), 1), np.maximum(times.steps[rows].max(axis=0), 1)
    hidden, traced = held - times.waiting[rows].sum(axis=0), times.kernels[rows].any(axis=0)
    usual = np.median((hidden / steps)[shown]) if (shown := traced & job.scope.judged).any() else 0
    share: Floats = np.clip(1 - np.where(traced, hidden, usual * steps) / held, 0, 1)
    return share
