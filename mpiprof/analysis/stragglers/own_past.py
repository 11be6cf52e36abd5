"""A rank beside its own usual steps: what it does in those, and why others took it longer."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.blame import lower_median
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.periods import RoundPeriods
from mpiprof.analysis.model.resources import Counter, Resources, weighted_mean
from mpiprof.analysis.model.spans import Floats, Ints, Mask
from mpiprof.analysis.stragglers.lateness import at_its_best, noise
from mpiprof.analysis.stragglers.lines import Line, Samples, steps_of
from mpiprof.analysis.thresholds import MOST
from mpiprof.trace import counter_names


@dataclass(frozen=True)
class Growth:
    cause: str  # as a straggler's
    line: Line | None = None


def usual_work(job: Job, own: Floats) -> Floats:
    """What each rank's `own` time would be at the pace of the job's quickest steps, without input and collections."""
    times, judged, steps = job.times, job.scope.judged, np.maximum(job.times.steps, 1)
    length = np.median((times.length / steps)[job.scope.rows], axis=0)
    quick = judged & (length <= (1 + thresholds.LEAST_DELAY) * at_its_best(length[judged]) + noise(length[judged]))

    def usually(part: Floats, preferred: Mask) -> Floats:
        periods = quick & preferred if (quick & preferred).any() else quick
        median: Floats = np.median((part / steps)[:, periods], axis=1, keepdims=True)
        return median

    # Kernels show work that hides behind exchanges in the other steps, and whether a GPU stood idle meanwhile.
    work = np.where(job.overlapped, usually(own, job.overlapped), usually(own, ~job.overlapped))
    aside = usually(times.fetching + times.collecting, quick)
    if times.on_gpu[:, quick].any():
        aside = np.minimum(aside, usually(times.unlaunched, ~job.overlapped))
    usual: Floats = (work - aside) * steps
    return usual


def affected(job: Job, grown: Floats) -> Ints:
    """The rows that had a fair part of the growth, the middling one first. `grown` is of the rows in scope."""
    usual = lower_median(grown[:, None])[0]
    order = np.argsort(np.abs(grown - usual), kind="stable")
    rows: Ints = job.scope.rows[order[grown[order] >= min(MOST * usual, usual)]]
    return rows


def growth_of(job: Job, row: int, late: Mask, usual: Mask, lost_ns: float) -> Growth:
    """`lost_ns` is what the `late` periods took longer, together."""
    times, resources = job.times, Resources(job.run, int(job.times.ranks[row]))
    slow, before = steps_of(job, row, late), steps_of(job, row, usual)
    if isinstance(job.periods, RoundPeriods):
        slow, before = (
            replace(stretch, count=periods.sum() * job.periods.group)
            for stretch, periods in ((slow, late), (before, usual))
        )
    starts, stops = times.work_start[row], times.work_stop[row]
    delay_ns, length = lost_ns / slow.count, (stops - starts).astype(float)

    def grown(part: Floats) -> float:
        return float(np.nansum(part[late]) / slow.count - np.nansum(part[usual]) / before.count)

    def counted(name: str) -> float:
        return grown(resources.mean_over(name, starts, stops) * length)

    starved = grown(times.unlaunched[row])
    if np.isfinite(times.gpu_use[row, late | usual]).all():
        starved = min(starved, grown((1 - times.gpu_use[row]) * times.length[row]))
    if times.on_gpu[row, late].any() and starved < MOST * delay_ns:
        throttled = [_throttled(resources, starts[each], stops[each]) for each in (late, usual)]
        if throttled[0] - throttled[1] >= MOST:
            return Growth("gpu_throttle")
        size, usual_size = (times.input_size[row, each].sum() / times.steps[row, each].sum() for each in (late, usual))
        return Growth("gpu_slow" if size <= usual_size * (1 + thresholds.LEAST_DELAY) else "compute")
    samples = Samples(job, slow, [before])
    line = samples.line(delay_ns)
    moved = max(map(counted, (counter_names.WRITTEN, counter_names.READ)))
    running, asleep = (samples.excess_ns(state) or 0 for state in (True, False))
    if line:
        running, asleep = (0, delay_ns) if line.is_blocked else (delay_ns, 0)
    on_cpu = counted(counter_names.CPU)
    # In order, each with the time that it explains.
    explained = {
        "gc": grown(times.collecting[row]),
        "cpu_contention": counted(counter_names.CPU_WAIT) - max(on_cpu, 0),
        "input": delay_ns if line and line.is_input else grown(times.fetching[row]),
        "io": max(counted(counter_names.IO_WAIT), moved / thresholds.IO_BYTES_A_SECOND),
        "blocked": asleep if line or on_cpu < MOST * delay_ns else 0,
        "compute": max(running, on_cpu),
    }
    cause = next((cause for cause, time in explained.items() if time >= MOST * delay_ns), "unknown")
    return Growth(cause, None if cause == "cpu_contention" else line)


def _throttled(resources: Resources, starts: Ints, stops: Ints) -> float:
    reasons, shares = sum(counter_names.THROTTLE_REASONS), [0.0]
    for counter in resources.of_each_gpu(counter_names.GPU_THROTTLE).values():
        bits = Counter(counter.times_ns, (counter.values.astype(np.int64) & reasons > 0).astype(float))
        shares.append(weighted_mean(bits.mean_over(starts, stops), stops - starts) or 0)
    return max(shares)
