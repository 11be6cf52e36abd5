"""Joins and splits delays, so that each is one finding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import Ints
from mpiprof.analysis.stragglers import pricing
from mpiprof.analysis.stragglers.causes import Suspect
from mpiprof.analysis.stragglers.lateness import ROTATING, STEADY, Delay, in_two_levels

_MOST_STRAGGLERS = 10


def grouped(job: Job, delays: list[Delay]) -> list[Delay]:
    faults = _together(job, [delay for delay in delays if not delay.is_by_design])
    return [part for fault in faults for part in _by_cause(job, fault)] + [each for each in delays if each.is_by_design]


def _by_cause(job: Job, delay: Delay) -> list[Delay]:
    """A rank that was slow already may become slower for another reason."""
    if delay.pattern != STEADY or len(delay.rows) > 1 or delay.is_upper_bound:
        return [delay]
    parts = in_two_levels(delay, np.maximum(job.times.steps[delay.rows[0]], 1))
    return parts if len(parts) > 1 and len({Suspect(job, part).cause().name for part in parts}) > 1 else [delay]


def _together(job: Job, delays: list[Delay]) -> list[Delay]:
    """One delay for each rank; one for a host whose ranks are slow together; one for a delay that goes round."""
    delays = [_joined(alike) for alike in _by(delays, lambda delay: (delay.rows.tobytes(), delay.pattern == ROTATING))]
    singles = [delay for delay in delays if len(delay.rows) == 1]
    rest = [delay for delay in delays if len(delay.rows) > 1]
    # One rank's large delay is not lost among those of others that are small, in all or in each period.
    sizes = np.array([[each.amount.sum(), each.amount[each.late].mean()] for each in singles]).reshape(-1, 2)
    largest = max(sizes.tolist(), default=0)
    large = np.array([each.rows[0] for each, size in zip(singles, sizes, strict=True) if (4 * size >= largest).all()])
    if len(large) > 1 and 2 * len(large) > len(pricing.peers_of(job, large)):
        turns = [delay for delay in rest if delay.pattern == ROTATING and not delay.is_uneven]
        return [
            replace(_joined(singles + turns), pattern=ROTATING),
            *(d for d in rest if all(d is not t for t in turns)),
        ]
    for alike in _by(singles, lambda delay: job.facts[delay.rows[0]].info.host):
        joined = _joined(alike)
        at_once = joined.late.sum() >= 0.75 * len(alike) * joined.periods.sum()
        rest += [joined] if at_once and host_of(job, joined.rows) else alike
    rest.sort(key=lambda delay: -delay.amount.max(axis=0).sum())
    if len(rest) > _MOST_STRAGGLERS:
        rest[_MOST_STRAGGLERS - 1 :] = [_joined(rest[_MOST_STRAGGLERS - 1 :])]
    return rest


def host_of(job: Job, rows: Ints) -> str | None:
    """The host that is at fault, if these are most of its ranks and there are other hosts."""
    hosts = [job.facts[row].info.host for row in job.scope.rows]
    named = {job.facts[row].info.host for row in rows}
    residents = sum(host in named for host in hosts)
    return named.pop() if len(named) == 1 and max(2, 0.75 * residents) <= len(rows) and residents < len(hosts) else None


def _by(delays: list[Delay], key: Callable[[Delay], object]) -> list[list[Delay]]:
    groups: dict[object, list[Delay]] = {}
    for delay in delays:
        groups.setdefault(key(delay), []).append(delay)
    return list(groups.values())


def _joined(delays: list[Delay]) -> Delay:
    rows = np.unique(np.concatenate([delay.rows for delay in delays]))
    late, amount = np.zeros((len(rows), delays[0].late.shape[1]), bool), np.zeros((len(rows), delays[0].late.shape[1]))
    for delay in delays:
        late[np.searchsorted(rows, delay.rows)] |= delay.late
        amount[np.searchsorted(rows, delay.rows)] += delay.amount
    return replace(max(delays, key=lambda delay: delay.amount.sum()), rows=rows, late=late, amount=amount)
