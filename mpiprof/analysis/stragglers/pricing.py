"""What being rid of a delay would save: by replay, or where that cannot be had, from the measured steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.blame import lower_median
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.replay.lanes import ARRIVAL, Lane
from mpiprof.analysis.model.replay.overlap import may_hide_work, profile, stretch_sums, true_share
from mpiprof.analysis.model.spans import Floats, Ints, Mask, first_to_last
from mpiprof.analysis.stragglers.cpu_contention import queued_in_transfers
from mpiprof.analysis.stragglers.input_sizes import as_usual
from mpiprof.analysis.stragglers.lateness import Delay, noise
from mpiprof.analysis.thresholds import ENOUGH_PERIODS

_CELLS_COMPARED = 20


def cure(job: Job, delays: Iterable[Delay], shared: bool = False) -> Floats:
    """The change to each rank's own time in each period. If `shared`, the extra work goes to all who could do it."""
    change = np.zeros_like(job.own)
    for delay in delays:
        change[delay.rows] -= delay.amount
        if shared or delay.is_uneven:
            among = peers_of(job, delay.rows)
            change[among] += delay.amount.sum(axis=0) / len(among)
    return change


def peers_of(job: Job, rows: Ints) -> Ints:
    """Those of their stage, with themselves. For a whole stage, all ranks."""
    everyone = job.scope.rows
    stage = everyone[np.isin(job.stages[everyone], job.stages[rows])]
    return stage if len(stage) > len(rows) or len(np.unique(job.stages[everyone])) == 1 else everyone


def saving(job: Job, change: Floats, after: Floats | None = None) -> float | None:
    """Of `change` to own time over the judged periods, once the change `after` has been made."""
    after = np.zeros_like(change) if after is None else after
    taken = np.maximum(-change, 0).max(axis=0)
    if job.replay_fits and taken[job.playable].any():
        before, then = (job.elapsed(played(job, each)) for each in (after, after + change))
        # Time also moves between the periods that are played and those beside them.
        most = np.maximum(-change, 0).sum()
        return float(np.clip((before - then) * taken.sum() / taken[job.playable].sum(), 0, most))
    if job.stages.any() or job.may_have_stages:
        return measured_difference(job, taken > 0) if not after.any() else None
    # With no pipeline, a step lasts as long as the rank with the most work needs.
    own = (job.own + after)[job.scope.rows]
    return max(float((own.max(axis=0) - (own + change[job.scope.rows]).max(axis=0)).sum()), 0)


def with_queueing(job: Job, delay: Delay, of_work_ns: float, change: Floats, after: Floats) -> float:
    """A rank that queues for its cores is slow in its transfers too, and so are peers whose threads spin for it. The
    steps without the delay show all of that. A replay shows only the transfers."""
    shares = queued_in_transfers(job, delay)
    if not shares.any():
        return of_work_ns
    if job.has_pace and not after.any() and (measured := measured_difference(job, delay.periods)) is not None:
        return measured
    if not (job.replay_fits and shares[job.playable].any()):
        return of_work_ns + float(shares @ job.times.transfer[delay.rows].min(axis=0))
    routes, cured = np.unique(np.concatenate([job.lanes[row].group for row in delay.rows])).tolist(), after + change
    saved = job.elapsed(played(job, cured)) - job.elapsed(played(job, cured, dict.fromkeys(routes, shares)))
    return of_work_ns + saved * float(shares.sum() / shares[job.playable].sum())


def saving_if_shared(job: Job, delay: Delay, saving_ns: float | None, after: Floats) -> float | None:
    """`saving_ns` is that of doing away with the extra work."""
    if delay.is_uneven or saving_ns is None:
        return saving_ns
    # Every rank does its part where the late ones did it all, so that part stays.
    if delay.is_serial or not job.stages.any():
        return saving_ns * float(1 - delay.late.sum() / delay.periods.sum() / len(job.scope.rows))
    return saving(job, cure(job, [delay], shared=True), after)


def played(job: Job, change: Floats, quicker: Mapping[int, Floats] | None = None) -> Floats:
    """`quicker` has, for some routes, the share of their transfers to take out in each period."""
    change = change * job.playable  # Elsewhere the others' waits are not known, and would not shrink with it.
    rows = np.flatnonzero(change.any(axis=1)).tolist()
    changes = {row: _spread(job, row, change) for row in rows}
    if not quicker:
        return job.replay.played(changes) if changes else job.replay.unchanged
    group, period = (np.concatenate([getattr(lane, name) for lane in job.lanes]) for name in ("group", "period"))
    routes = np.array(sorted(quicker), np.int64)
    shares = np.pad([quicker[route] for route in routes.tolist()], (0, 1))
    return job.replay.played(changes, shares[np.where(np.isin(group, routes), routes.searchsorted(group), -1), period])


def without(job: Job, late: Mask) -> Mask:
    """The judged periods to compare `late` with, if there are enough: those with no tracer on, for preference."""
    others = job.scope.judged & ~late
    return next((each for each in (others & ~job.scope.traced, others) if each.sum() >= 3), others & False)


def measured_difference(job: Job, late: Mask, besides: Floats | float = 0) -> float | None:
    """How much longer the `late` periods took than as many of the other steps, which other delays made `besides`
    longer. Where those are not known well, the steps are left out."""
    if not (usual := without(job, late | (job.overlapped & (besides > 0)))).any():
        return None
    rows = job.scope.rows
    length, steps = np.median(job.times.length[rows], axis=0), job.times.steps[rows].max(axis=0)
    if not job.has_steps:  # Rounds may be unlike parts of an iteration, so only whole stretches can be compared.
        span = first_to_last(late) & job.scope.judged
        if (usual & ~span).sum() >= ENOUGH_PERIODS:
            return max(float((length - (length - besides)[usual & ~span].mean())[span].sum()), 0)
    return max(float((length - as_usual(job, (length - besides) / np.maximum(steps, 1), usual) * steps)[late].sum()), 0)


def without_overlap(job: Job, delay: Delay, delays: list[Delay]) -> Delay:
    """A GPU that computes while it waits seems to have less work, which makes a slow one seem slower than it is."""
    late, steps = delay.periods, np.maximum(job.times.steps[delay.rows].max(axis=0), 1)
    hidden, shown = late & job.overlapped, late & ~job.overlapped
    largest = delay.amount.max(axis=0)
    if delay.is_for_its_inputs or not largest[hidden].any():
        return delay
    cells = _beside_peers(job, delay, np.flatnonzero(hidden & job.playable))
    is_queued = 2 * sum(may_hide_work(*cell) for cell in cells) >= len(cells)
    if not (is_queued or _peers_seem_to_work_less(job, delay)):
        return delay
    at_other_times = [other for other in delays if 2 * (other.periods & late).sum() <= late.sum()]
    besides = -cure(job, at_other_times).min(axis=0)
    if shown.sum() >= 3:
        apparent = largest / steps
        share = (apparent[shown].mean() + _change_since(job, apparent, hidden, shown)) / apparent[hidden].mean()
    elif (grown := measured_difference(job, late, besides)) is not None:
        # A rank whose own work did not grow is not why the steps did. Nor is one that only hides less of it.
        if (usual := without(job, late | (besides > 0) | ~job.overlapped)).any():
            parts = (part[delay.rows] / steps for part in (job.own, job.times.length - job.times.held))
            each = [(part - np.median(part[:, usual], axis=1, keepdims=True)) * steps * delay.late for part in parts]
            growth = np.min(each, axis=0).max(axis=0).sum()
            grown = growth if 2 * growth < grown else grown
        share = grown / largest.sum()
    elif not job.has_steps or (share := _by_ratio(delay, cells)) is None:
        return replace(delay, is_upper_bound=True)
    return replace(delay, amount=delay.amount * np.where(hidden, np.clip(share, 0, 1), 1))


def _peers_seem_to_work_less(job: Job, delay: Delay) -> bool:
    """Than they do in the steps without the delay, or than their kernels show."""
    times, judged, hidden = job.times, job.scope.judged, delay.periods & job.overlapped
    peers = np.setdiff1d(peers_of(job, delay.rows), delay.rows)
    if not len(peers):
        return False
    steps = np.maximum(times.steps[peers], 1)
    own, kernels = (lower_median(part[peers] / steps) for part in (job.own, times.in_kernels))
    known = ((own, judged & job.overlapped & ~delay.periods), (kernels, judged & ~job.overlapped))
    lacking = max(((as_usual(job, *each) - own)[hidden].mean() for each in known if each[1].any()), default=0)
    return bool(lacking > thresholds.MAY_BE_HIDDEN * (delay.amount.max(axis=0) / steps[0])[hidden].mean())


def _change_since(job: Job, apparent: Floats, hidden: Mask, shown: Mask) -> float:
    """Of a delay, from the steps next to those that show it to all `hidden` ones: as far as step time changed too."""
    rows, periods = job.scope.rows, np.flatnonzero(hidden)
    length = np.median(job.times.length[rows] / np.maximum(job.times.steps[rows], 1), axis=0)
    near = periods[np.argsort(np.abs(periods - np.median(np.flatnonzero(shown))))[:ENOUGH_PERIODS]]
    of_step, of_delay = (float(each[periods].mean() - np.median(each[near])) for each in (length, apparent))
    if of_step * of_delay <= 0 or abs(of_step) <= 2 * noise(length[periods]):
        return 0
    # A tracer makes steps longer, if anything: where they were shorter under it, the growth had begun.
    begun = max(float(np.median(length[near]) - length[shown].mean()), 0) * (of_step > 0)
    return min(of_step, of_delay, key=abs) + begun


def _beside_peers(job: Job, delay: Delay, periods: Ints) -> list[tuple[Lane, Lane, Mask]]:
    """For some of the periods: the latest rank's lane, that of a middling peer, and the period."""
    found = []
    for period in periods[:: len(periods) // _CELLS_COMPARED + 1]:
        slow = int(delay.rows[delay.amount[:, period].argmax()])
        peers = np.setdiff1d(peers_of(job, delay.rows), delay.rows[delay.late[:, period]])
        if len(peers):
            peer = peers[np.argsort(job.own[peers, period])[(len(peers) - 1) // 2]]
            found.append((job.lanes[slow], job.lanes[peer], np.arange(job.times.periods) == period))
    return found


def _by_ratio(delay: Delay, cells: list[tuple[Lane, Lane, Mask]]) -> float | None:
    shares = np.array([1.0, *(true_share(*cell) for cell in cells)], float)
    weights, known = np.array([1.0, *(delay.amount[:, cell[2]].max() for cell in cells)]), ~np.isnan(shares)
    return float(np.average(shares[known], weights=weights[known])) if cells and 2 * known.sum() > len(known) else None


def _spread(job: Job, row: int, change: Floats) -> Floats:
    """Over the row's stretches: less work comes out of those that are longer than usual, or with nothing to compare
    them with, out of input and collections."""
    lane, late = job.lanes[row], (change[row] < 0) & job.playable
    weights = lane.work.copy()
    if late.any():
        usual, is_late = _usual_work(job, row, late, change), np.append(late, False)[lane.period]
        if usual is None:
            extra = np.clip(lane.aside / np.maximum(lane.work, 1), 1e-6, 1)
        else:
            extra = np.clip(1 - usual / np.maximum(stretch_sums(lane, lane.work, lane), 1), 1e-6, 1)
        if (weights * extra)[is_late].sum() > thresholds.MOST * -change[row, late].sum():
            weights *= np.where(is_late, extra, 1)
    sums = np.bincount(lane.period + 1, weights, job.times.periods + 1)[1:]
    spread: Floats = weights * np.append(change[row] / np.maximum(sums, 1e-9), 0)[lane.period]
    return np.maximum(spread, -lane.work)


def _arrivals(lane: Lane) -> int:
    return int((lane.kind == ARRIVAL).sum())


def _usual_work(job: Job, row: int, late: Mask, change: Floats) -> Floats | None:
    """For each point, the work of its stretch: on a peer in the same step, or without one, in its own past."""
    lane, past = job.lanes[row], job.playable & ~late
    peers = [peer for peer in peers_of(job, np.array([row])) if job.stages[peer] == job.stages[row]]
    peers = [peer for peer in peers if (change[peer, late] >= 0).all()]
    if peers and not job.may_have_stages:
        shown = job.own[:, late & job.overlapped].sum(axis=1)
        peers.sort(key=lambda peer: -shown[peer])  # Least is hidden where most shows.
        # Stretches are compared by their number, so the peer should have as many exchanges.
        peer = min(peers[:_CELLS_COMPARED], key=lambda peer: abs(_arrivals(job.lanes[peer]) - _arrivals(lane)))
        other, is_hidden = job.lanes[peer], np.append(job.overlapped, False)[lane.period]
        # Where one of them has longer transfers in a stretch, it did that much of its work behind them.
        behind = stretch_sums(other, other.transfer, lane) - stretch_sums(lane, lane.transfer, lane)
        on_peer: Floats = stretch_sums(other, other.work, lane) + behind * is_hidden
        return on_peer
    # A step with kernels shows work that is hidden in one without, so like is compared with like where there is any.
    alike = past & (job.overlapped == (job.overlapped[late].mean() > thresholds.MOST))
    past = alike if alike.any() else past
    usual = np.append(profile(lane, lane.work, past), np.zeros(lane.stretch.max() + 1))[lane.stretch]
    return usual if past.any() else None
