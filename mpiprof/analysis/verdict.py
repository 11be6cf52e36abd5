"""Found, clear or unknown, and the sentence that a report leads with."""

from __future__ import annotations

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.findings.never_arrived import NEVER_ARRIVED
from mpiprof.analysis.model.blame import lower_median
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import Floats
from mpiprof.analysis.report import (
    CLEAR,
    FOUND,
    HANG,
    STRAGGLER,
    UNKNOWN,
    WHERE_THE_TIME_GOES,
    Coverage,
    Finding,
)
from mpiprof.text import formats, wording

_CANNOT_TELL = "mpiprof cannot tell whether a rank holds the others up"


def verdict(job: Job, findings: list[Finding], coverage: Coverage) -> tuple[str, str]:
    """The state and the sentence. `findings` are largest first."""
    is_covered = coverage.fraction >= thresholds.CLEAR_COVERAGE
    for kind in (HANG, NEVER_ARRIVED):
        if stuck := [finding for finding in findings if finding.kind == kind]:
            return FOUND, stuck[0].message
    if costly := [finding for finding in findings if finding.kind in WHERE_THE_TIME_GOES]:
        # The largest leads, whatever its kind. A rank that is at fault is never left out.
        culprits = [finding for finding in costly if finding.kind == STRAGGLER]
        told = dict.fromkeys(finding.message for finding in [costly[0], *culprits[:1]])
        is_partial = not is_covered and coverage.gaps and job.run.manifest.size > 1
        return FOUND, " ".join(told) + (f" But {_blindness(coverage)}" if is_partial else "")
    if not any(facts.events for facts in job.facts):
        return UNKNOWN, "No events were recorded, so there is nothing to judge."
    if len(job.scope.rows) < 2 and job.run.manifest.size < 2:
        return CLEAR, "There is only one rank to judge, so none can hold another up."
    if not is_covered and coverage.gaps:
        return UNKNOWN, f"{_CANNOT_TELL}: {_blindness(coverage)}"
    if job.scope.judged.sum() < thresholds.ENOUGH_PERIODS:
        return UNKNOWN, _too_few(job)
    doubt = _waits_for_one(job) or _all_wait(job) or _wait_unrecorded(job) or _all_blocked(job)
    return doubt or (CLEAR, f"No rank holds the others up.{_transfers(job)}")


def _exposed(job: Job) -> Floats:
    """In each period, the share of the ranks' waits that no GPU is seen to compute through."""
    times, rows = job.times, job.scope.rows
    share = np.minimum(times.waiting[rows].sum(axis=0) / np.maximum(times.held[rows].sum(axis=0), 1), 1)
    return np.where(times.kernels[rows].any(axis=0), share, 1)


def _all_wait(job: Job) -> tuple[str, str] | None:
    """Ranks with equal work lose time all the same if they do it one after another."""
    judged = job.scope.judged
    share = job.share((job.times.held * _exposed(job))[job.scope.rows][:, judged].sum(axis=1).min(), judged)
    if share < thresholds.STEADY_WAIT_SHARE:
        return None
    return UNKNOWN, (
        "mpiprof cannot tell what a fix would save, but the ranks take turns: each waits for others for "
        f"{share:.0%} of {job.basis} or more. The timeline's critical path shows whose turn it is."
    )


def _wait_unrecorded(job: Job) -> tuple[str, str] | None:
    """Ranks that meet in some way that is not recorded all have the same own time. But the one that they wait for is
    not asleep where they are."""
    sampled = {row: sleeps for row in job.scope.rows.tolist() if (sleeps := job.facts[row].sleeps)}
    lines = sorted({line for sleeps in sampled.values() for line in sleeps.shares}, key=str)
    if len(sampled) < 2 or not lines:
        return None
    rows = np.array(list(sampled))
    shares = np.array([[sleeps.shares.get(line, 0) for line in lines] for sleeps in sampled.values()])
    counts, usual = np.array([[sleeps.samples] for sleeps in sampled.values()]), -lower_median(-shares)
    own = (job.own[rows] * job.scope.judged).sum(axis=1) / max(job.elapsed(job.times.length, job.scope.judged), 1)
    # A rank that spends the difference in recorded waits is only quicker.
    lacking = usual - shares - (np.quantile(own, 0.5, method="higher") - own).clip(0)[:, None]
    use = job.times.gpu_use[rows][:, job.scope.judged]
    if np.isfinite(use).any():  # They may only be waiting for their own GPUs, for as long as those are busy.
        lacking = np.minimum(lacking, 1 - np.nanmean(use))
    sigmas = lacking / np.sqrt((usual * (1 - usual) + shares * (1 - shares) + 1 / counts) / counts)
    sigmas[lacking < thresholds.STEADY_WAIT_SHARE] = 0
    row, line = np.unravel_index(sigmas.argmax(), sigmas.shape)
    if sigmas[row, line] < np.sqrt(2 * np.log(sigmas.size / thresholds.CHANCE)):
        return None
    return UNKNOWN, (
        f"{_CANNOT_TELL}: rank {job.times.ranks[rows[row]]} sleeps or waits in {lines[line]} for "
        f"{shares[row, line]:.0%} of the loop, and the others for {usual[line]:.0%}. They may be waiting for it there, "
        "in some way that mpiprof does not record."
    )


def _all_blocked(job: Job) -> tuple[str, str] | None:
    """Summaries show no link that was always slow, nor a slow rank whose stage has less work than the others."""
    judged = job.scope.judged
    most = thresholds.STEADY_WAIT_SHARE if job.may_have_stages else thresholds.TRANSFER_BOUND_SHARE
    if not job.run.overview or (share := job.share(job.least_blocked[judged].sum(), judged)) < most:
        return None
    return UNKNOWN, (
        f"{_CANNOT_TELL}: none stands out by its work, but all are in communication for {share:.0%} of {job.basis} or "
        f"more. The summaries do not show whether a {'stage or a ' * job.may_have_stages}link is why."
    )


def _transfers(job: Job) -> str:
    """A network that was always slow has nothing to be compared with. Only kernels show what compute does not hide."""
    times, rows = job.times, job.scope.rows
    shown = job.scope.judged & (times.on_gpu & (times.kernels > 0))[rows].all(axis=0)
    share = times.transfer[rows][:, shown].sum() / max(times.total[rows][:, shown].sum(), 1)
    group = max(job.groups.listed(), key=lambda group: group.transfer_ns, default=None)
    if share < thresholds.TRANSFER_BOUND_SHARE or group is None:
        return ""
    rate = f", most of all in {group.name} at {formats.size(group.bus_bytes_per_second, brief=True)}/s of bus bandwidth"
    rate *= bool(group.bus_bytes_per_second)
    return (
        f" But the GPUs stand still in transfers for {share:.0%} of {job.basis}{rate}. "
        "This run cannot tell whether the network could do better: compare it with a bandwidth test."
    )


def _blindness(coverage: Coverage) -> str:
    gap = coverage.gaps[0]
    part = f"waiting could be seen in only {coverage.fraction:.0%} of the loop; in the rest " * (coverage.fraction > 0)
    return f"{part}{gap.reason} ({wording.ranks(gap.ranks)})."


def _too_few(job: Job) -> str:
    text, judged = (
        f"There are too few {'steps' if job.has_steps else 'exchanges'} to name a straggler.",
        job.scope.judged,
    )
    caused = job.caused[:, judged].sum(axis=1) / max(len(job.facts) - 1, 1)
    if job.has_steps and job.share(caused.max(), judged) >= thresholds.LEAST_SAVING:
        rank, wait = job.times.ranks[caused.argmax()], formats.duration(caused.max(), brief=True)
        text += f" In the few there are, the others waited longest for rank {rank}: {wait} each."
    return text


def _waits_for_one(job: Job) -> tuple[str, str] | None:
    """The last guard, which asks only who came last."""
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
    return UNKNOWN, (
        f"mpiprof cannot tell what it costs, but rank {times.ranks[rows[shares.argmax()]]} is {how} the last to "
        f"arrive: the others wait for it for {shares.max():.0%} of {job.basis} or more."
    )
