"""The whole job became slower."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.findings.straggler import when
from mpiprof.analysis.model.blame import lower_median
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.periods import RoundPeriods
from mpiprof.analysis.report import SLOWDOWN, Finding
from mpiprof.analysis.stragglers.causes import WAIT_ELSEWHERE
from mpiprof.analysis.stragglers.detection import added_by_stragglers, stragglers_of
from mpiprof.analysis.stragglers.lateness import slow_stretch
from mpiprof.analysis.stragglers.own_past import affected, growth_of
from mpiprof.analysis.thresholds import ENOUGH_PERIODS
from mpiprof.text import formats, wording

_COMPARE = "Look for what changed at that step, or grows with each one."
# For each cause: the words for it, and the remedy.
_CAUSES = {
    "gc": ("Python's garbage collector takes longer.", "Look for objects that pile up; gc.freeze() exempts old ones."),
    "cpu_contention": ("The ranks wait longer for cores.", "Find what else began to run on their hosts."),
    "input": ("The ranks wait longer for input.", "Check the storage, and whether the data has outgrown a cache."),
    "io": ("The ranks read or write more.", _COMPARE),
    "blocked": ("The ranks sleep or wait for longer.", WAIT_ELSEWHERE),
    "compute": ("The ranks compute for longer.", _COMPARE),
    "gpu_slow": ("The GPUs take longer over inputs of the same size.", "Check their clocks, and what else uses them."),
    "gpu_throttle": ("The GPUs are throttled.", "Check their cooling and power limits."),
    "unknown": ("The cause is not known.", _COMPARE),
}


def find(job: Job) -> Iterator[Finding]:
    """By the own time of most ranks, so that neither a straggler nor a slow network passes for it."""
    rows, hidden = job.scope.rows, job.scope.judged & job.overlapped
    # Steps with kernels show work that the others hide behind their exchanges, so they are not compared with those.
    judged = np.flatnonzero(hidden if hidden.sum() >= 2 * ENOUGH_PERIODS else job.scope.judged)
    if not job.has_pace or len(judged) < 2 * ENOUGH_PERIODS:
        return
    steps = np.maximum(job.times.steps[rows].max(axis=0), 1)[judged]
    own, length = job.own[rows][:, judged] / steps, np.median(job.times.length[rows][:, judged], axis=0) / steps
    tenth = max(ENOUGH_PERIODS, len(judged) // 10)
    # A long run may have been slow for most of its first tenth too.
    early = min(slice(tenth), slice(min(tenth, 4 * ENOUGH_PERIODS)), key=lambda part: float(np.median(length[part])))
    grown, usual_ns = own - np.median(own[:, early], axis=1, keepdims=True), np.median(length[early])
    growth = lower_median(grown)
    growth = np.where(hidden[judged], np.minimum(growth, length - usual_ns), growth)  # or they only hide less
    slow = slow_stretch(growth, np.zeros(len(growth)), thresholds.STALL_SHARE * usual_ns, 1)
    if not slow.any() or slow[: ENOUGH_PERIODS // 2 + 1].any():
        return
    # Without steps, rounds that took next to none of the time set the program up, as by broadcasting its settings.
    if not job.has_steps and length[: slow.argmax()].sum() < thresholds.LEAST_SAVING * length.sum():
        return
    # Stragglers and stalls are findings of their own.
    length = length - added_by_stragglers(job)[judged] / steps
    was_ns, now_ns = (float(np.median(length[part])) for part in (slice(int(slow.argmax())), slow))
    added = np.minimum(length, np.quantile(length[slow], 0.75)) - was_ns
    lost_ns = float((added * steps)[slow].sum()) * min(float(np.median(growth[slow])) / max(now_ns - was_ns, 1) * 2, 1)
    late, before = np.zeros((2, job.times.periods), bool)
    late[judged[slow]], before[judged[: slow.argmax()]] = True, True
    cost, is_lasting = job.share(lost_ns, job.scope.judged), (length * steps)[slow].sum() >= thresholds.LASTING_NS
    if now_ns < (1 + thresholds.STALL_SHARE) * was_ns or (cost < thresholds.STALL_SHARE and not is_lasting):
        return
    slower = affected(job, np.median(grown[:, slow], axis=1))
    found = growth_of(job, int(slower[0]), late, before, lost_ns)
    may_be_the_machine = found.cause in ("cpu_contention", "compute", "unknown") and not job.times.on_gpu.any()
    if may_be_the_machine and not is_lasting and now_ns < thresholds.PLAIN_SLOWDOWN * was_ns:
        return
    (reason, remedy), (words, timing) = _CAUSES[found.cause], when(job, late, is_steady=True)
    ranks = sorted(job.times.ranks[slower].tolist())
    if len(slower) < len(rows):
        reason += f" That is so only on {wording.ranks(ranks)}, for which the rest wait."
    if found.line:
        reason += f" The time goes to {found.line.sentence(' a step' if job.has_steps else ' a round', 'before')}."
    if stragglers_of(job):
        reason += " These times leave out what stragglers add."
    if isinstance(job.periods, RoundPeriods):
        was_ns, now_ns = was_ns / job.periods.group, now_ns / job.periods.group
        words = f" a round since round {(int(late.argmax()) - 1) * job.periods.group + 2:,}"
        remedy = remedy.replace(_COMPARE, "Look for what changed then, unless it is another phase of the program.")
    now, was = (formats.duration(time, brief=True) for time in (now_ns, was_ns))
    yield Finding(
        kind=SLOWDOWN,
        cause=found.cause,
        cost_fraction=cost,
        message=f"The job became {now_ns / was_ns:.1f} times slower: {now}{words}, against {was} before, "
        f"{cost:.0%} of {job.basis}. {reason}",
        remedy=remedy,
        evidence={"before_ns": round(was_ns), "after_ns": round(now_ns), "ranks": ranks, **timing}
        | (found.line.evidence if found.line else {}),
    )
