"""Transfers that take longer than the same ones do elsewhere, or did before."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import Floats, Mask
from mpiprof.analysis.model.statistics.groups import Route
from mpiprof.analysis.stragglers import pricing
from mpiprof.analysis.stragglers.cpu_contention import stalled_shares
from mpiprof.analysis.stragglers.detection import added_by_stragglers
from mpiprof.analysis.stragglers.lateness import at_its_best, slow_stretch
from mpiprof.analysis.thresholds import ENOUGH_PERIODS


@dataclass(frozen=True)
class SlowTransfers:
    routes: list[Route]  # none where only the ranks' time in transfers shows it
    late: Mask
    times_slower: float
    delay_ns: float  # the most that one route lost
    saving_ns: float | None
    is_upper_bound: bool  # GPUs may have computed behind them


def slow_transfers(job: Job) -> SlowTransfers | None:
    excess = _excess_by_route(job)
    known = np.max([np.zeros(job.times.periods), *excess.values()], axis=0)
    blocked, off_routes = _excess_off_routes(job, known)
    if not excess and not off_routes.any():
        return None
    routes = {key: job.groups.routes[key] for key in excess}
    most = np.where(known > 0, known, off_routes)
    late = most > 0
    measured, shown = _measured_saving(job, late), job.playable & late & ~job.overlapped
    periods = shown if shown.any() else job.playable & late
    saving = measured
    if job.replay_fits and known[periods].any() and (measured is None or (shown.any() and (most == known).all())):
        shares = {key: lost / np.maximum(routes[key].transfer, 1) for key, lost in excess.items()}
        cured = pricing.played(job, np.zeros_like(job.own), shares)
        saved = job.elapsed(job.replay.unchanged, periods) - job.elapsed(cured, periods)
        saving = saved * float(most.sum() / known[periods].sum())
    # On a host a transfer is work for the processors too, and varies with whatever else they do.
    on_gpu = all(route.on_gpu for route in routes.values()) and job.times.on_gpu[:, late].any()
    least = thresholds.LEAST_SAVING if on_gpu else thresholds.STEADY_WAIT_SHARE
    if job.share(most.sum() if saving is None else saving, job.scope.judged) < least:
        return None
    transfers = [(routes[key].transfer, lost) for key, lost in excess.items()] or [(blocked, off_routes)]
    transfer, lost = max(transfers, key=lambda each: each[1].sum())
    slower = float(transfer[lost > 0].sum() / max((transfer - lost)[lost > 0].sum(), 1))
    is_upper_bound = measured is None and not shown.any()
    return SlowTransfers(list(routes.values()), late, slower, float(most.sum()), saving, is_upper_bound)


def _measured_saving(job: Job, late: Mask) -> float | None:
    """Without what stragglers added to those steps and not to the others."""
    late = (late | np.append(False, late[:-1])) & job.scope.judged  # Other groups feel it in the next step.
    if (grown := pricing.measured_difference(job, late)) is None:
        return None
    added, steps = added_by_stragglers(job), np.maximum(job.times.steps.max(axis=0), 1)
    usual = np.median((added / steps)[pricing.without(job, late)])
    return max(grown - float((added - usual * steps)[late].sum()), 0)


def _excess_by_route(job: Job) -> dict[int, Floats]:
    judged = job.scope.judged & ~job.times.calls_lost.any(axis=0)
    if not judged.any():
        return {}
    crowded = stalled_shares(job, judged).max() > thresholds.CONTENDED
    steps = np.maximum(job.times.steps.max(axis=0), 1)
    hosts = {facts.info.rank: facts.info.host for facts in job.facts}
    alike: dict[object, list[tuple[int, Mask, Floats]]] = defaultdict(list)
    calls: dict[int, float] = {}
    for key, route in job.groups.routes.items():
        used = judged & (route.calls > 0)
        if used.sum() < ENOUGH_PERIODS or (crowded and not route.on_gpu) or not _shows_transfers(job, route):
            continue
        # Only periods with the route's usual traffic show whether it is slow.
        load = np.array([route.bytes / steps, route.calls / steps, route.largest])
        usual_load = np.median(load[:, used], axis=1, keepdims=True)
        is_usual = used & np.isclose(load, usual_load, rtol=0.1).all(axis=0)
        if is_usual.sum() >= ENOUGH_PERIODS and usual_load[0]:
            places = len({hosts.get(rank) for rank in route.ranks})
            traffic = (load / np.maximum(usual_load, 1e-9)).max(axis=0) * steps * used
            size, calls[key], largest = usual_load.ravel()
            like = route.is_message, len(route.ranks), places, round(size / calls[key]), largest
            alike[like].append((key, is_usual, traffic))
    excess = {}
    for members in alike.values():
        times = {key: (job.groups.routes[key].transfer / steps)[is_usual] for key, is_usual, _ in members}
        a_call = _norm(job, {key: float(np.median(each)) / calls[key] for key, each in times.items()})
        for key, is_usual, traffic in members:
            usual = min(a_call * calls[key], at_its_best(times[key]))
            lost = _over(times[key], np.full(len(times[key]), usual), len(job.groups.routes))
            if lost.any():
                # A period with other traffic, such as a reduction for the log, is as slow as those around it.
                around = np.interp(np.arange(len(steps)), np.flatnonzero(is_usual), lost) > 0
                excess[key] = np.maximum(job.groups.routes[key].transfer - usual * traffic, 0) * (traffic > 0) * around
                excess[key][is_usual] = lost * steps[is_usual]
    return excess


def _norm(job: Job, times: dict[int, float]) -> float:
    """The middling time of like routes. In a short pipeline or ring, one rank's link is in most of them."""
    slow = [key for key, time in times.items() if time >= thresholds.SLOW_TRANSFER_TIMES * min(times.values()) > 0]
    is_one_link = slow and len(set.intersection(*(job.groups.routes[key].ranks for key in slow))) == 1
    return median_low(time for key, time in times.items() if not (is_one_link and key in slow))


def _shows_transfers(job: Job, route: Route) -> bool:
    """A wait looks like a transfer if it is for a rank that was not recorded, or for a message by another clock."""
    if route.is_message:
        return job.matcher.clocks_are_bounded
    return len(job.facts) >= job.run.manifest.size or 0 < route.size <= len(route.ranks)


def _excess_off_routes(job: Job, known: Floats) -> tuple[Floats, Floats]:
    """The time in transfers of the rank that had least; and if no route has most of it, how much of it was extra. That
    is so where events were dropped, or tensors are fused. `known` is what the routes show of it."""
    times, rows = job.times, job.scope.rows
    used = job.scope.judged & ~times.kernels.any(axis=0)  # Kernels would hide a part.
    lost, excess = used & times.calls_lost.any(axis=0), np.zeros(times.periods)
    if used.sum() < ENOUGH_PERIODS or len(rows) < job.run.manifest.size:
        return excess, excess
    blocked, steps = job.least_blocked, np.maximum(times.steps.max(axis=0), 1)
    if not lost.any() and (job.matcher.clocks_are_bounded or not job.traffic.matrix()):
        blocked = (times.transfer - times.unattributed)[rows].min(axis=0).clip(0)
        on_routes = sum(route.transfer[used].sum() for route in job.groups.routes.values())
        lost = used & (on_routes < thresholds.MOST * blocked[used].sum())
    if not lost.any() or (not times.on_gpu[:, lost].any() and stalled_shares(job, lost).max() > thresholds.CONTENDED):
        return excess, excess
    each, work = (blocked / steps)[used], (job.own[rows].max(axis=0) / steps)[used]
    usual = at_its_best(each - (known / steps)[used])
    # Longer work makes longer bubbles, and may have more to send.
    grown = np.maximum(work / max(np.median(work[each <= max(usual, each.min())]), 1), 1)
    excess[used] = _over(each, usual * grown, 1) * steps[used]
    return blocked, excess * excess[lost].any()


def _over(times: Floats, usual: Floats, tries: int) -> Floats:
    """The excess in one lasting stretch or, if that is much more, in all periods that are far above the noise."""
    least, excess = max((thresholds.SLOW_TRANSFER_TIMES - 1) * usual.min(), thresholds.JITTER_NS), times - usual
    spread = np.diff(np.quantile(excess, [0.1, 0.35]))[0]  # about a standard deviation, unless most are slow
    steady, stands_out = slow_stretch(times, usual, least, tries), excess > max(least, thresholds.SPIKE_SIGMAS * spread)
    recurs = stands_out.sum() >= ENOUGH_PERIODS and excess[stands_out & ~steady].sum() > excess[steady].sum() / 4
    lost: Floats = excess.clip(0) * (stands_out if recurs else steady)
    return lost
