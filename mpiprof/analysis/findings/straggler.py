"""A rank, a host, a stage or one rank after another holds the others up."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mpiprof.analysis.findings import imbalance, pipeline_bubble
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.periods import RoundPeriods
from mpiprof.analysis.model.spans import Mask
from mpiprof.analysis.report import STRAGGLER, Finding
from mpiprof.analysis.stragglers import pricing
from mpiprof.analysis.stragglers.causes import Suspect
from mpiprof.analysis.stragglers.detection import Straggler, stragglers_of
from mpiprof.analysis.stragglers.grouping import host_of
from mpiprof.analysis.stragglers.lateness import ROTATING, STEADY, Delay
from mpiprof.analysis.thresholds import CLEAR_COVERAGE
from mpiprof.text import formats, wording

_MOST_STRETCHES = 100
_EVEN_OUT = "Even out each step's work over the ranks: batch samples of like length, or pack them."


def find(job: Job) -> Iterator[Finding]:
    """Also what would be left once the stragglers are cured."""
    stragglers = stragglers_of(job)
    for straggler in stragglers:
        others = {rank for other in stragglers if other is not straggler for rank in _ranks(job, other.delay)}
        yield _finding(job, straggler, sorted(others - set(_ranks(job, straggler.delay))))
    cured = pricing.cure(job, [straggler.delay for straggler in stragglers])
    yield from pipeline_bubble.find(job, cured)
    yield from imbalance.find(job, cured)


def when(job: Job, late: Mask, is_steady: bool) -> tuple[str, dict[str, Any]]:
    """The words that follow a delay's length, and the evidence for them."""
    judged, counts = job.scope.judged, job.times.steps.max(axis=0)
    affected, steps = int(counts[late].sum()), int(counts[judged].sum())
    if not job.has_steps:
        return "" if is_steady else f" in {wording.counted(int(late.sum()), 'delay')}", {}
    spans, whole = job.steps_in(np.flatnonzero(late)), job.steps_in(np.flatnonzero(judged))
    first, last = spans[0][0], spans[-1][1]
    # One that comes now and then has ended only if it is overdue.
    pause = 0 if is_steady else max(np.diff(np.ravel(spans))[1::2], default=0)
    # A loop's last step lacks what would have led up to the next one.
    has_begun, is_over = first > whole[0][0] + pause, last + pause + 1 < whole[-1][1]
    text = " a step" if is_steady or affected == steps else f" in {affected:,} of {steps:,} steps"
    every = None if is_steady else interval_of([span[0] for span in spans])
    text = f" in every {wording.ordinal(every)} step, {affected:,} times" if every and affected == len(spans) else text
    if is_steady and (has_begun or is_over):
        begin = f" from step {first:,} to" if has_begun else " until step"
        text += f"{begin} {last:,}" if is_over else f" since step {first:,}"
    # What was there in the first step that could be judged was there from the start, for all that is known.
    since = first if has_begun or job.scope.loop[: judged.argmax()].any() else job.steps_in(np.zeros(1, int))[0][0]
    evidence = {"steps": spans[:_MOST_STRETCHES], "steps_affected": affected, "steps_judged": steps}
    return text, evidence | {"since_step": since, "still_slow": not is_over, "every_steps": every}


def interval_of(steps: list[int]) -> int | None:
    """If nearly all are a multiple of it apart: some may lie in steps that were not judged."""
    gaps = np.diff(steps)
    usual = int(np.quantile(gaps, 0.5, method="lower")) if len(gaps) > 1 else 0
    return usual if usual > 1 and np.mean(gaps % usual == 0) >= CLEAR_COVERAGE else None


def who(job: Job, rows: list[int]) -> str:
    ranks, rest = wording.ranks(job.times.ranks[rows]), len(job.scope.rows) - len(rows)
    holds_up = f"holds up the other {'rank' if rest == 1 else f'{rest:,} ranks'}"
    if len(rows) == 1:
        info, stage = job.facts[rows[0]].info, _stage(job, rows)
        places = [info.host, info.gpu_index and f"GPU {info.gpu_index}", None if stage is None else f"stage {stage}"]
        return f"{ranks} ({', '.join(filter(None, places))}) {holds_up}" if any(places) else f"{ranks} {holds_up}"
    if (stage := _stage(job, rows)) is not None:
        return f"stage {stage} of the pipeline ({ranks}) {holds_up}"
    host = host_of(job, np.array(rows))
    return f"host {host} ({ranks}) {holds_up}" if host else f"{ranks} {holds_up.replace('holds', 'hold')}"


def _finding(job: Job, straggler: Straggler, others: list[int]) -> Finding:
    delay, judged = straggler.delay, job.scope.judged
    cause, late, ranks = Suspect(job, delay).cause(), delay.periods, _ranks(job, delay)
    words, timing = when(job, late, delay.pattern == STEADY)
    delay_ns = -pricing.cure(job, [delay]).min(axis=0).sum() / timing.get("steps_affected", 1)
    if isinstance(job.periods, RoundPeriods) and delay.pattern == STEADY:
        rounds = int(late.sum()) * job.periods.group
        words = f" ({formats.duration(delay_ns / rounds, brief=True)} in each of {rounds:,} rounds)"
    cost, alone, shared = (
        None if time is None else job.share(time, judged)
        for time in (straggler.saving_ns, straggler.saving_alone_ns, straggler.saving_if_shared_ns)
    )
    subject = who(job, delay.rows.tolist())
    if delay.pattern == ROTATING:
        start = "Work is uneven from step to step on" if delay.is_uneven else "The straggler rotates among"
        subject = f"{start} {wording.ranks(ranks)}: one after another holds the rest up"
    price = "; what that costs cannot be told" if cost is None else f", {cost:.0%} of {job.basis}"
    length = "up to " * delay.is_upper_bound + formats.duration(delay_ns, brief=True)
    message = f"{subject} by {length}{words}{price}. {cause.reason}"
    message += " The others have nothing to do meanwhile." * delay.is_serial
    evidence = {"pattern": delay.pattern, **cause.evidence, **timing, "delay_ns": round(delay_ns), "ranks": ranks}
    host = host_of(job, delay.rows) if delay.pattern != ROTATING else None
    evidence |= {"host": host, "stage": _stage(job, delay.rows.tolist()), "cost_fraction_if_shared": shared}
    if others:
        evidence |= {"other_stragglers": others, "cost_fraction_if_fixed_alone": alone}
        if alone is not None and cost and alone < 0.8 * cost:
            message += f" Fixing only this would save {alone:.0%}, because of {wording.ranks(others)}."
    remedy = cause.remedy
    if cause.name == "gpu_slow" and delay.pattern == ROTATING:
        remedy = f"No one GPU is at fault. {_EVEN_OUT}"
    elif cause.name in ("compute", "unknown", "blocked"):
        if delay.is_uneven:
            remedy = _EVEN_OUT
        elif delay.is_serial:
            remedy = "Let the others work while it does that, or share it among them."
        elif evidence["stage"] is not None:
            remedy = "Move layers from that stage to the others."
        elif host and cause.name != "blocked":
            remedy = "Compare that host with the others (load, clock speeds, storage), or leave it out."
        if shared is not None and not delay.is_uneven:
            lead = {"compute": "Sharing", "blocked": "If that stands for work, sharing"} if cause.is_sure else {}
            message += f" {lead.get(cause.name, 'If it is work, sharing')} it would save {shared:.0%}."
    return Finding(
        kind=STRAGGLER,
        rank=ranks[0] if len(ranks) == 1 else None,
        cause=cause.name,
        cost_fraction=cost,
        message=message,
        remedy=remedy,
        evidence=evidence,
    )


def _ranks(job: Job, delay: Delay) -> list[int]:
    return sorted(job.times.ranks[delay.rows].tolist())


def _stage(job: Job, rows: list[int]) -> int | None:
    """The stage of a pipeline, if these are all its ranks."""
    stages = job.stages[job.scope.rows]
    is_whole = (job.stages[rows] == job.stages[rows[0]]).all() and (stages == job.stages[rows[0]]).sum() == len(rows)
    return int(job.stages[rows[0]]) if is_whole and job.is_pipeline else None
