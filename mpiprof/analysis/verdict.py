"""Found, clear or unknown, and the sentence that a report leads with."""

from __future__ import annotations

from mpiprof.analysis import thresholds
from mpiprof.analysis.findings.never_arrived import NEVER_ARRIVED
from mpiprof.analysis.guards import CANNOT_TELL, doubt
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.report import (
    CLEAR,
    FOUND,
    HANG,
    STRAGGLER,
    UNKNOWN,
    WHERE_THE_TIME_GOES,
    Coverage,
    Finding,
)
from mpiprof.text import formats, wording


def verdict(job: Job, findings: list[Finding], coverage: Coverage) -> tuple[str, str]:
    """The state and the sentence. `findings` are largest first."""
    is_covered = coverage.fraction >= thresholds.CLEAR_COVERAGE
    for kind in (HANG, NEVER_ARRIVED):
        if stuck := [finding for finding in findings if finding.kind == kind]:
            return FOUND, stuck[0].message
    if costly := [finding for finding in findings if finding.kind in WHERE_THE_TIME_GOES]:
        # The largest leads, whatever its kind. A rank that is at fault is never left out.
        culprits = [finding for finding in costly if finding.kind == STRAGGLER]
        told = dict.fromkeys(finding.message for finding in [costly[0], *culprits[:1]])
        is_partial = not is_covered and coverage.gaps and job.run.manifest.size > 1
        return FOUND, " ".join(told) + (f" But {_blindness(coverage)}" if is_partial else "")
    if not any(facts.events for facts in job.facts):
        return UNKNOWN, "No events were recorded, so there is nothing to judge."
    if len(job.scope.rows) < 2 and job.run.manifest.size < 2:
        return CLEAR, "There is only one rank to judge, so none can hold another up."
    if not is_covered and coverage.gaps:
        return UNKNOWN, f"{CANNOT_TELL}: {_blindness(coverage)}"
    if job.scope.judged.sum() < thresholds.ENOUGH_PERIODS:
        return UNKNOWN, _too_few(job)
    if reason := doubt(job):
        return UNKNOWN, reason
    return CLEAR, f"No rank holds the others up.{_transfers(job)}"


def _transfers(job: Job) -> str:
    """A network that was always slow has nothing to be compared with. Only kernels show what compute does not hide."""
    times, rows = job.times, job.scope.rows
    shown = job.scope.judged & (times.on_gpu & (times.kernels > 0))[rows].all(axis=0)
    share = times.transfer[rows][:, shown].sum() / max(times.total[rows][:, shown].sum(), 1)
    group = max(job.groups.listed(), key=lambda group: group.transfer_ns, default=None)
    if share < thresholds.TRANSFER_BOUND_SHARE or group is None:
        return ""
    rate = f", most of all in {group.name} at {formats.size(group.bus_bytes_per_second, brief=True)}/s of bus bandwidth"
    rate *= bool(group.bus_bytes_per_second)
    return (
        f" But the GPUs stand still in transfers for {share:.0%} of {job.basis}{rate}. "
        "This run cannot tell whether the network could do better: compare it with a bandwidth test."
    )


def _blindness(coverage: Coverage) -> str:
    gap = coverage.gaps[0]
    part = f"waiting could be seen in only {coverage.fraction:.0%} of the loop; in the rest " * (coverage.fraction > 0)
    return f"{part}{gap.reason} ({wording.ranks(gap.ranks)})."


def _too_few(job: Job) -> str:
    text, judged = (
        f"There are too few {'steps' if job.has_steps else 'exchanges'} to name a straggler.",
        job.scope.judged,
    )
    caused = job.caused[:, judged].sum(axis=1) / max(len(job.facts) - 1, 1)
    if job.has_steps and job.share(caused.max(), judged) >= thresholds.LEAST_SAVING:
        rank, wait = job.times.ranks[caused.argmax()], formats.duration(caused.max(), brief=True)
        text += f" In the few there are, the others waited longest for rank {rank}: {wait} each."
    return text
