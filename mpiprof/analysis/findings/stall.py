"""All ranks stop now and then: for a checkpoint, an evaluation, or something else."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from mpiprof.analysis import thresholds
from mpiprof.analysis.findings.straggler import interval_of
from mpiprof.analysis.model.blame import lower_median
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import Floats, Mask, Spans
from mpiprof.analysis.report import STALL, STRAGGLER, Finding
from mpiprof.analysis.stragglers.lateness import OCCASIONAL, noise
from mpiprof.analysis.stragglers.lines import Line, Samples, Stretch
from mpiprof.analysis.stragglers.own_past import affected, growth_of
from mpiprof.text import formats, wording

_NEIGHBOURS, _MOST_STRETCHES = 15, 100
# For each cause: the words for it, and the remedy.
_CAUSES = {
    "checkpoint": ("for a checkpoint", "Save less often, asynchronously, or a shard from each rank."),
    "evaluation": ("for evaluation", "Evaluate less often or on fewer samples, or in a job of its own."),
    "gc": (
        "for Python's garbage collector",
        "Call gc.freeze() after setting up, so that collections have less to do.",
    ),
    "io": ("for file I/O", "Read or write less often, from a background thread, or on local disk."),
    "input": ("for input", "Keep the loader's workers from one epoch to the next, and prefetch further."),
    "unknown": ("", "Do what happens in those steps less often, or in the background."),
}


def find(job: Job) -> Iterator[Finding]:
    rows, loop, times = job.scope.rows, job.scope.loop, job.times
    if not job.has_pace or loop.sum() < thresholds.ENOUGH_PERIODS:
        return
    known, warm = np.zeros(times.periods), ~job.scope.warm_up & ~times.broken[rows].any(axis=0)
    for cause in ("checkpoint", "evaluation"):
        spans = {row: getattr(job.facts[row].phases, cause) for row in rows if getattr(job.facts[row].phases, cause)}
        if spans:
            each = {row: own.within(times.start[row], times.stop[row]) * warm for row, own in spans.items()}
            lost, row = np.max(list(each.values()), axis=0).astype(float), max(each, key=lambda row: each[row].sum())
            # Where ranks meet on their GPUs, a stall after one step lengthens the next.
            known += np.max(
                [own.within(times.work_start[at], times.work_stop[at]) for at, own in spans.items()], axis=0
            )
            # What only some ranks do in every step is a straggler's.
            if 2 * len(spans) > len(rows) or 2 * (lost > 0).sum() < loop.sum():
                yield from _named(job, cause, lost, row, spans)
    yield from _unnamed(job, known)


def told_once(finding: Finding, findings: list[Finding]) -> Finding:
    """A rank that saves or evaluates alone is a straggler too, which must not read as a second cost."""
    delays = [first for first, _ in finding.evidence.get("steps", ())] if finding.kind == STRAGGLER else []
    for stall in findings if delays else ():
        if stall.kind == STALL and stall.evidence["ranks"] == [finding.rank]:
            stops = {first + later for first, _ in stall.evidence["steps"] for later in (0, 1)}
            if finding.evidence["pattern"] == OCCASIONAL and sum(step in stops for step in delays) > len(delays) / 2:
                message = f"So rank {finding.rank} holds up the others, for as long as its {stall.cause} takes."
                return replace(finding, message=message, remedy=stall.remedy, cost_fraction=stall.cost_fraction)
    return finding


def _named(job: Job, cause: str, lost: Floats, row: int, spans: dict[int, Spans]) -> Iterator[Finding]:
    # A sample at the end of a phase reaches into the next step.
    late = lost > thresholds.MOST * np.median(lost[lost > lost.max() / 4]) if lost.any() else lost > 0
    if _cost(job, lost) >= thresholds.STALL_SHARE:
        steps = Spans.of(job.times.start[row, lost > 0], job.times.stop[row, lost > 0])
        inside = Stretch(row, spans[row] & steps, int(late.sum()))
        line = Samples(job, inside, [], with_waits=True).line(lost.sum() / late.sum())
        yield _finding(job, cause, late, lost, line, list(spans))


def _unnamed(job: Job, known: Floats) -> Iterator[Finding]:
    """The time that most ranks have over their usual steps."""
    rows, judged = job.scope.rows, job.scope.judged
    if judged.sum() < thresholds.ENOUGH_PERIODS:
        return
    steps = np.maximum(job.times.steps[rows].max(axis=0), 1)[judged]
    own = job.own[rows][:, judged] / steps
    grown = own - np.median(own, axis=1, keepdims=True)
    common = lower_median(grown)
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(common, _NEIGHBOURS // 2, "reflect"), _NEIGHBOURS)
    least = max(thresholds.SPIKE_SIGMAS * noise(common), thresholds.PLAIN_DELAY * np.median(job.scope.typical[judged]))
    excess, lost = common - np.median(nearby, axis=1) - known[judged] / steps, np.zeros(len(judged))
    lost[judged] = excess * steps * (excess > max(least, excess.max() / 10))
    late = lost > 0
    if _cost(job, lost) < thresholds.STALL_SHARE:
        return
    stalled = affected(job, grown[:, late[judged]].sum(axis=1))
    growth = growth_of(job, int(stalled[0]), late, judged & ~late, float(lost.sum()))
    cause = growth.cause if growth.cause in _CAUSES else "unknown"
    # Without steps, the long rounds may be the very work that the program is for. In a summary, a long step may be a
    # host that waits for its GPU to catch up.
    is_summary = (job.times.calls_lost & job.times.on_gpu)[:, late].any()
    if (is_summary or not job.has_steps) and growth.cause in ("compute", "gpu_slow", "unknown"):
        return
    is_regular = interval_of([first for first, _ in job.steps_in(np.flatnonzero(late))])
    # Whatever else a machine does stops a job briefly too.
    if is_regular or growth.line or cause != "unknown" or np.median(lost[late]) >= thresholds.STALL_NS:
        yield _finding(job, cause, late, lost, growth.line, stalled.tolist())


def _cost(job: Job, lost: Floats) -> float:
    """A step that mpiprof's own work touched is not in the loop, but its stall counts, with a usual step."""
    loop = job.scope.loop
    besides_ns = (lost + np.median(job.scope.typical[loop]))[(lost > 0) & ~loop].sum()
    return job.share(lost.sum(), loop, besides_ns)


def _finding(job: Job, cause: str, late: Mask, lost: Floats, line: Line | None, rows: list[int]) -> Finding:
    spans, count, cost, lost_ns = job.steps_in(np.flatnonzero(late)), int(late.sum()), _cost(job, lost), lost.sum()
    firsts = [first for first, _ in spans]
    every = 1 if job.has_steps and late[job.scope.loop].all() else interval_of(firsts)
    every = every or (firsts[0] if len(firsts) == 2 and firsts[1] == 2 * firsts[0] else None)
    when = {None: wording.counted(count, "time"), 1: "in every step"}.get(every, f"every {every} steps")
    when = f"after step {firsts[0]:,}" if count == 1 and firsts else when
    words, remedy = _CAUSES[cause]
    remedy = remedy if job.has_steps else remedy.replace("steps", "rounds")
    length = formats.duration(lost_ns / count, brief=True)
    whole = "the loop" if job.has_steps else job.basis
    ranks = sorted(job.times.ranks[rows].tolist())
    who = f" on {wording.ranks(ranks)}" * (len(rows) < len(job.scope.rows))
    message = f"The job stops for {length} {when}{f' {words}' * bool(words)}{who}, {cost:.0%} of {whole}."
    evidence = {
        "every_steps": every,
        "ranks": ranks,
        "stalls": count,
        "stall_ns": round(float(lost_ns) / count),
        "steps": spans[:_MOST_STRETCHES],
    }
    return Finding(
        kind=STALL,
        cause=cause,
        cost_fraction=cost,
        message=message + (f" The time goes to {line.where}." if line else ""),
        remedy=remedy,
        evidence=evidence | (line.evidence if line else {}),
    )
