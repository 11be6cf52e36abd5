"""How much of a rank's lateness is the scheduler's doing.

On a host with more work than cores some rank is always last, and for a while the same one. That rank is no straggler.
One that alone has to queue for its cores is.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import Floats, Ints, Mask, stretches
from mpiprof.analysis.stragglers.lateness import ROTATING, STEADY, Delay
from mpiprof.analysis.stragglers.lines import Samples, ever_ran, steps_of


@dataclass(frozen=True)
class CpuContention:
    stalled: float  # the share of its time that the rank spent in the queue for a core
    peers_stalled: float
    queued: float  # the share of its time that would go if it queued no more than they do
    explained: float  # the share of its delay that this accounts for
    delay: float  # as a share of its own time
    packed: bool  # its host has more ranks than cores

    @property
    def starved(self) -> bool:
        if self.packed:
            alone = self.stalled >= max(0.4, 4 * self.peers_stalled)
        else:  # A rank's own threads keep one another waiting too.
            alone = self.stalled >= self.peers_stalled + 0.2 and self.peers_stalled < 0.4
        return alone and self.explained >= 0.5

    @property
    def unlucky(self) -> bool:
        """The longer the queue, the further apart equal ranks drift, by more than their counters show."""
        drift = 0.25 * min(self.stalled, self.peers_stalled) ** 2
        return not self.starved and (self.explained >= 0.5 or self.delay * (1 - max(self.explained, 0)) < drift)


def stalled_shares(job: Job, periods: Mask) -> Floats:
    """For each rank; 0 where nothing was sampled. With many threads, it is the share of their time."""
    times = job.times
    wait, cpu = times.cpu_wait[:, periods], np.nan_to_num(times.cpu[:, periods])
    weights = times.length[:, periods] * np.isfinite(wait)
    wait = np.nan_to_num(wait)
    shares: Floats = (wait * weights).sum(axis=1) / np.maximum((np.maximum(wait + cpu, 1) * weights).sum(axis=1), 1)
    return shares


def queued_in_transfers(job: Job, delay: Delay) -> Floats:
    """In each period, the share of a starved rank's transfers that is queueing: on a host, its cores move the bytes."""
    row, peers, late, lost_ns = _worst_of(job, delay)
    if delay.pattern != STEADY or not late.any():
        return np.zeros(len(late))
    contention = contention_of(job, row, peers, late, lost_ns)
    return np.where(late & ~job.times.on_gpu[row] & contention.starved, contention.queued, 0.0)


def _worst_of(job: Job, delay: Delay) -> tuple[int, Ints, Mask, float]:
    """Its latest row, the other rows, and that row's late periods and lost time."""
    worst = int(delay.amount.sum(axis=1).argmax())
    row = int(delay.rows[worst])
    peers = job.comparable(job.scope.rows[job.scope.rows != row])
    return row, peers, delay.late[worst], float(delay.amount[worst].sum())


def is_schedulers_doing(job: Job, delay: Delay) -> bool:
    return _queue_explains(job, delay) and not _is_in_code_of_its_own(job, delay)


def _is_in_code_of_its_own(job: Job, delay: Delay) -> bool:
    """A scheduler slows the code that a rank runs, but gives it none that its peers never run."""
    row, peers, late, lost_ns = _worst_of(job, delay)
    if delay.pattern == ROTATING or job.share(lost_ns, job.scope.judged) < thresholds.LEAST_SAVING:
        return False
    few = peers[: thresholds.PEERS_READ].tolist()
    slow, *usual = (steps_of(job, each, late) for each in (row, *few))
    line = Samples(job, slow, usual).line(lost_ns / slow.count)
    return line is not None and not ever_ran(job, few, line.frame)


def _queue_explains(job: Job, delay: Delay) -> bool:
    times, judged = job.times, job.scope.judged
    row, peers, late, lost_ns = _worst_of(job, delay)
    if not late.any() or times.collecting[row, late].sum() >= thresholds.MOST * lost_ns:
        return False
    if times.on_gpu[row, late].all() and job.starved_ns(row, late, peers.tolist()) < thresholds.MOST * lost_ns:
        return False
    contention = contention_of(job, row, peers, late, lost_ns)
    if contention.starved and delay.pattern == STEADY:
        return False
    # A sample is longer than a short step, so a delay's queueing may show in the steps beside it.
    around = late if delay.pattern == STEADY else judged
    # The counters are sums over its threads and workers, and the loop has only its share of their queueing.
    wait, cpu = (np.nan_to_num(part[[row, *peers]][:, around]) for part in (times.cpu_wait, times.cpu))
    queued = (wait / np.maximum(wait + cpu, 1) * job.own[[row, *peers]][:, around]).sum(axis=1)
    # What its peers queue for at the same time makes it no later than them.
    queued_ns = queued[0] - np.median(queued[1:]) * (delay.pattern == STEADY)
    if delay.pattern == STEADY and late[judged].all():
        # Queueing only ever adds time, so more work shows in a rank's best periods too.
        best = np.quantile((job.own / np.maximum(times.length, 1))[:, late], 0.1, axis=1)
        at_its_best = (best[row] - np.median(best[peers])) * times.length[row, late].sum()
        is_masked = contention.stalled >= thresholds.CONTENDED and job.has_steps and at_its_best < lost_ns / 4
        return contention.unlucky or bool(is_masked)
    # A scheduler's delays come in all sizes, and its bad placements last a while. The job's own are alike, and recur.
    each = delay.amount / np.maximum(times.steps[delay.rows], 1)
    low, middle, high = np.quantile(each[delay.late], [0.25, 0.5, 0.75])
    spread, is_long = (high - low) / max(middle, 1), middle > 3 * thresholds.TIME_SLICE_NS
    if queued_ns < thresholds.MOST * lost_ns:
        is_plain = job.share(delay.amount.max(axis=0).sum(), judged) >= 2 * thresholds.PLAIN_DELAY
        return delay.pattern == ROTATING and not (spread <= 0.1 or is_long or is_plain)
    recurs = is_long or sum(len(stretches(np.flatnonzero(each))) for each in delay.late) >= thresholds.ENOUGH_PERIODS
    return contention.unlucky or not (recurs and spread <= 0.3 and middle > thresholds.TIME_SLICE_NS)


def contention_of(job: Job, row: int, peers: Ints, periods: Mask, excess_ns: float) -> CpuContention:
    shares, own = stalled_shares(job, periods), job.own[:, periods].sum(axis=1)
    stalled, peers_stalled = float(shares[row]), float(np.median(shares[peers]))
    queued = 1 - (1 - stalled) / max(1 - peers_stalled, 0.01)
    explained = float(own[row]) * queued / max(excess_ns, 1)
    neighbours = [facts.info for facts in job.facts if facts.info.host == job.facts[row].info.host]
    packed = 0 < len({cpu for info in neighbours for cpu in info.cpus}) < len(neighbours)
    return CpuContention(stalled, peers_stalled, queued, explained, excess_ns / max(float(own[row]), 1), packed)
