"""Decides which late ranks really hold the job up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.blame import lower_median
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.periods import SlicePeriods
from mpiprof.analysis.model.spans import Floats, Ints
from mpiprof.analysis.stragglers import pricing
from mpiprof.analysis.stragglers.cpu_contention import is_schedulers_doing
from mpiprof.analysis.stragglers.grouping import grouped
from mpiprof.analysis.stragglers.input_sizes import slow_for_its_inputs
from mpiprof.analysis.stragglers.lateness import (
    OCCASIONAL,
    ROTATING,
    STEADY,
    Delay,
    spikes,
    steady_delays,
    uneven_steps,
)
from mpiprof.analysis.stragglers.own_past import usual_work
from mpiprof.analysis.stragglers.serial_work import serial_work
from mpiprof.analysis.thresholds import ENOUGH_PERIODS

_MOST_BLOCKS = 24


@dataclass(frozen=True)
class Straggler:
    """Savings are None where they cannot be told."""

    delay: Delay
    saving_ns: float | None = None  # once any other stragglers are cured as well
    saving_alone_ns: float | None = None
    saving_if_shared_ns: float | None = None


_FOUND: WeakKeyDictionary[Job, list[Straggler]] = WeakKeyDictionary()


def stragglers_of(job: Job) -> list[Straggler]:
    """Largest first."""
    if job not in _FOUND:
        _FOUND[job] = _stragglers(job)
    return _FOUND[job]


def added_by_stragglers(job: Job) -> Floats:
    """To each period's length, so that no other finding is charged for it."""
    added = np.zeros(job.times.periods)
    for straggler in stragglers_of(job):
        delay = straggler.delay.amount.max(axis=0)
        added += delay * (straggler.saving_ns or 0) / max(delay.sum(), 1)
    return added


def _stragglers(job: Job) -> list[Straggler]:
    if len(job.scope.rows) < 2 or not job.scope.judged.any():
        return []
    apparent = list(_delays(job))
    delays = grouped(job, _as_the_few_show(job, [pricing.without_overlap(job, each, apparent) for each in apparent]))
    if serial := serial_work(job):
        delays = [serial, *(delay for delay in delays if serial.rows[0] not in delay.rows)]
    # Nobody will fix what is not reported, so the rest are priced again without it.
    while True:
        stragglers = [_priced(job, delay, delays) for delay in delays]
        delays = [each.delay for each in stragglers if _matters(job, each.delay, each.saving_ns)]
        if len(delays) == len(stragglers):
            break
    stragglers = [Straggler(each.delay) if each.delay.is_upper_bound else each for each in stragglers]
    return sorted(stragglers, key=lambda straggler: -(straggler.saving_ns or 0))


def _priced(job: Job, delay: Delay, delays: list[Delay]) -> Straggler:
    change = pricing.cure(job, [delay])
    # A fault is priced in the pipeline as it is, and a heavy stage once the faults are gone.
    before = [each for each in delays if each is not delay and (delay.is_by_design or not each.is_by_design)]
    others = pricing.cure(job, before)
    saving = _saving(job, delay, change, others)
    alone = _saving(job, delay, change, np.zeros_like(change)) if others.any() else saving
    return Straggler(delay, saving, alone, pricing.saving_if_shared(job, delay, saving, others))


def _as_the_few_show(job: Job, delays: list[Delay]) -> list[Delay]:
    """Summaries do not tell what a GPU computed while it waited. The events of the ranks that were read whole may."""
    if not any(delay.is_upper_bound for delay in delays) or (few := job.few) is None:
        return delays
    seen = list(_delays(few))

    def corrected(delay: Delay) -> Delay:
        same = (other for other in seen if np.isin(few.times.ranks[other.rows], job.times.ranks[delay.rows]).all())
        other = next(same, None)
        if other is None or (true := pricing.without_overlap(few, other, seen)).is_upper_bound:
            return delay
        share = min(_a_step(few, true) / max(_a_step(job, delay), 1), 1)
        return replace(delay, amount=delay.amount * share, is_upper_bound=False)

    return [corrected(delay) if delay.is_upper_bound else delay for delay in delays]


def _a_step(job: Job, delay: Delay) -> float:
    return float(delay.amount.max(axis=0).sum() / job.times.steps.max(axis=0)[job.scope.judged].sum())


def _saving(job: Job, delay: Delay, change: Floats, after: Floats) -> float | None:
    of_work = pricing.saving(job, change, after)
    return None if of_work is None else pricing.with_queueing(job, delay, of_work, change, after)


def _matters(job: Job, delay: Delay, saving_ns: float | None) -> bool:
    judged, late = job.scope.judged, delay.periods
    if saving_ns is None:
        return job.share(delay.amount.max(axis=0).sum(), judged) >= thresholds.PLAIN_DELAY
    late_ns = job.times.length[delay.rows[0], late].sum()
    if delay.pattern == STEADY and late_ns >= thresholds.LASTING_NS and saving_ns >= thresholds.LEAST_DELAY * late_ns:
        return True
    least = thresholds.UNEVEN_STEPS_SHARE if delay.pattern == ROTATING else thresholds.LEAST_SAVING
    return job.share(saving_ns, judged) >= (thresholds.UNEVEN_STAGES_SHARE if delay.is_by_design else least)


def _delays(job: Job) -> Iterator[Delay]:
    """Each rank beside its peers, and then each stage beside the other stages."""
    rows, own = job.scope.rows, job.own.copy()
    stages = [rows[job.stages[rows] == stage] for stage in np.unique(job.stages[rows])]
    for peers in stages:
        if (slow := slow_for_its_inputs(job, peers)) and not is_schedulers_doing(job, slow):
            own += pricing.cure(job, [slow])
            yield slow
        for delay in _among(job, own[peers], [peers[[place]] for place in range(len(peers))]):
            own += pricing.cure(job, [delay])
            yield delay
    if len(stages) < 2:
        return
    # Stages differ by design, so what one has beyond its usual work comes first, and the usual work after that.
    for is_by_design, left_out, patterns in ((False, usual_work(job, own), [STEADY, OCCASIONAL]), (True, 0, [STEADY])):
        times = np.array([lower_median((own - left_out)[peers]) for peers in stages])
        for delay in _among(job, times, stages):
            if 2 * len(delay.rows) <= len(rows) and delay.pattern in patterns:
                own += pricing.cure(job, [delay])
                yield replace(delay, is_by_design=is_by_design)


def _among(job: Job, own: Floats, members: list[Ints]) -> list[Delay]:
    """`own` has a row for each of `members`. Smaller delays show once the larger have been taken away."""
    if len(members) < 2:
        return []
    judged, rows = np.flatnonzero(job.scope.judged), np.concatenate(members)
    # A period may stand for several steps, and not each for as many.
    steps = np.maximum(job.times.steps[rows][:, judged].max(axis=0), 1)
    own, length = own[:, judged] / steps, np.median(job.times.length[rows][:, judged], axis=0) / steps
    floor_ns = _floor_ns(job)
    found: list[Delay] = []

    def take(delays: list[Delay]) -> bool:
        before = len(found)
        for delay in delays:
            copies = [len(members[row]) for row in delay.rows]
            late, amount = np.zeros((sum(copies), job.times.periods), bool), np.zeros((sum(copies), job.times.periods))
            late[:, judged], amount[:, judged] = (np.repeat(x, copies, 0) for x in (delay.late, delay.amount * steps))
            whole = replace(delay, rows=np.concatenate([members[row] for row in delay.rows]), late=late, amount=amount)
            if not is_schedulers_doing(job, whole):
                own[delay.rows] -= delay.amount
                found.append(whole)
        return len(found) > before

    starts = _blocks(job, length)
    sizes = np.diff(starts, append=len(length))
    in_blocks = steady_delays(np.add.reduceat(own, starts, 1), np.add.reduceat(length, starts), floor_ns * sizes.mean())
    take([_by_period(delay, sizes, own) for delay in in_blocks])
    if not isinstance(job.periods, SlicePeriods) or not found:
        # Ranks that are out of step do the same work in different rounds, which looks like taking turns.
        is_out_of_step = bool(found) and sizes.max() > 1
        first = [delay for delay in spikes(own, length, floor_ns) if delay.pattern != ROTATING or not is_out_of_step]
        if take(first) and found[-1].pattern != ROTATING:
            take([delay for delay in spikes(own, length, floor_ns) if delay.pattern != ROTATING])
        if job.has_steps and all(delay.pattern != ROTATING for delay in found):
            take(uneven_steps(own, length))
    return found


def _floor_ns(job: Job) -> float:
    """The least delay in a step that is worth believing."""
    if job.scope.judged.sum() >= ENOUGH_PERIODS or job.times.on_gpu[:, job.scope.judged].any():
        return thresholds.JITTER_NS
    return 2 * thresholds.TIME_SLICE_NS if job.has_steps or job.run.manifest.imported else thresholds.START_UP_NS


def _blocks(job: Job, length: Floats) -> Ints:
    """Without steps, periods may be unlike parts of one iteration; stretches of equal time are comparable."""
    periods, count = len(length), min(_MOST_BLOCKS, len(length) // 2)
    if job.has_steps or count < 2 * ENOUGH_PERIODS:
        return np.arange(periods)
    cuts = np.searchsorted(np.cumsum(length) - length, np.arange(count) * length.sum() / count)
    blocks = np.unique(cuts[cuts < periods])
    return blocks if len(blocks) >= 2 * ENOUGH_PERIODS else np.arange(periods)


def _by_period(delay: Delay, sizes: Ints, own: Floats) -> Delay:
    """The delay of blocks lies in the periods where the rank's own time exceeds the usual."""
    if sizes.max() == 1:
        return delay
    late = np.repeat(delay.late, sizes, 1)
    over = np.maximum(own[delay.rows] - lower_median(own), 1e-3) * late
    return replace(delay, late=late, amount=over * min(delay.amount.sum() / over.sum(), 1))
