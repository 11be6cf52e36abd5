"""In how much of the loop waiting could be seen, and why not in the rest."""

from __future__ import annotations

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import Mask
from mpiprof.analysis.report import Coverage, Gap
from mpiprof.probe.choices import PARTS_THAT_SHOW_WAITING
from mpiprof.text import remedies

_MOST_GAPS = 50


def coverage_of(job: Job) -> Coverage:
    times, scope, manifest = job.times, job.scope, job.run.manifest
    rows, everyone = scope.rows, job.times.ranks[scope.rows].tolist()
    # Steps whose own records were dropped are as much a part of the loop as the others.
    dropped = times.broken[rows] & np.logical_or.accumulate(scope.loop[::-1])[::-1] & ~scope.warm_up
    loop = scope.loop | dropped.any(axis=0)
    length = times.length[rows].max(axis=0, initial=0)
    most_unseen = (1 - thresholds.CLEAR_COVERAGE) * length
    blind: list[tuple[Mask, list[int], str]] = []

    def add(cells: Mask, reason: str) -> None:
        ranks = times.ranks[rows[(cells & loop).any(axis=1)]]
        blind.append((cells.any(axis=0) & loop, ranks.tolist(), reason))

    others = [facts for facts in job.facts if job.has_steps and facts.events and not facts.info.steps]
    if stepless := [facts.info.rank for facts in others if not facts.info.exit_code]:
        blind.append((loop, stepless, "some ranks have no steps to compare; mark them with `with mpiprof.step():`"))
    if absent := sorted(set(range(manifest.size)) - {*everyone, *stepless}):
        blind.append((loop, absent, "too little was recorded of some ranks"))
    if hidden := [part for part in manifest.disabled if part in PARTS_THAT_SHOW_WAITING]:
        blind.append((loop, everyone, f"--disable {','.join(hidden)} hides waiting"))
    unseen: dict[str, list[int]] = {}
    for facts in job.facts:
        for notice in facts.info.notices:
            if notice.code == "waits_unseen":
                unseen.setdefault(str(notice).split(": ", 1)[-1].rstrip("."), []).append(facts.info.rank)
    blind += [(loop, ranks, reason) for reason, ranks in unseen.items()]
    add(times.untimed[rows], remedies.UNTIMED_ON_GPU)
    add(times.unseen[rows] | dropped, "events were dropped there; a larger --max-size keeps them")
    if job.run.overview:
        between = times.length[rows] - times.total[rows] > most_unseen
        add(between, "much time lies between the steps, where the summaries do not show waiting")
    add(
        times.unmatched[rows] > most_unseen,
        "ranks were blocked in exchanges whose other sides are missing, or in one-sided calls",
    )
    polls, lost = times.polling[rows] > most_unseen, times.calls_lost[rows]
    usually_polls = 2 * (polls & ~lost).sum(axis=1, keepdims=True) > (~lost).sum(axis=1, keepdims=True)
    add(
        polls | (lost & usually_polls),  # Summaries take such pauses for work.
        "ranks polled for a late rank, with pauses that may be work or sleep; a blocking wait would show which",
    )
    # A delay builds up until the ranks next meet, so they need not meet in every step. But a job that hardly ever does
    # has some other way to talk.
    meets = ((times.blocked > times.profiler) | times.meets | times.untimed | times.calls_lost)[rows] & loop
    silent = meets.sum(axis=1) < min(thresholds.ENOUGH_PERIODS, loop.sum() / 2)
    add(silent[:, None] & loop, "no communication between the ranks was recorded")

    gaps = [
        Gap(steps=steps, ranks=ranks, reason=reason)
        for periods, ranks, reason in sorted(blind, key=lambda each: -length[each[0]].sum())
        if periods.any()
        for steps in (job.steps_in(np.flatnonzero(periods)) if job.has_steps else (None,))
    ]
    covered = loop & ~np.logical_or.reduce([periods for periods, _, _ in blind])
    return Coverage(
        fraction=round(float(length[covered].sum() / max(length[loop].sum(), 1)), 4), gaps=gaps[:_MOST_GAPS]
    )
