"""Which findings of a running job are open: each begins once, and ends only when the job is seen to be rid of it."""

from __future__ import annotations

from dataclasses import dataclass

import msgspec

from mpiprof.analysis import thresholds
from mpiprof.analysis.report import FAILURE, HANG, STALL, UNKNOWN, WHERE_THE_TIME_GOES, Finding, Report
from mpiprof.rundir.manifest import Attempt
from mpiprof.text import wording

LIVE_KINDS = (HANG, *WHERE_THE_TIME_GOES, "gpu_errors", "memory_low")
Key = tuple[str, int | None, str | None]


class LiveVerdict(msgspec.Struct, frozen=True, kw_only=True):
    """Of the recent steps."""

    verdict_state: str = UNKNOWN
    verdict: str = ""
    part: str | None = None
    findings: list[Finding] = []
    step_ns: int | None = None  # of the newest few
    last_step: int | None = None
    attempts: list[Attempt] = []
    told: list[Key] = []  # all that has been announced since the job began


@dataclass(frozen=True)
class _Open:
    finding: Finding
    step_ns: int | None  # when it was last found


def key_of(finding: Finding) -> Key:
    """Its cause may become known only later."""
    if finding.kind == FAILURE:
        return FAILURE, finding.evidence.get("attempt"), None
    return finding.kind, finding.rank, finding.evidence.get("host")


def is_current(finding: Finding) -> bool:
    """A delay that has come once or twice may be an accident."""
    evidence = finding.evidence
    comes_and_goes = finding.kind == STALL or evidence.get("pattern") == "occasional"
    is_rare = comes_and_goes and evidence.get("stalls", evidence.get("steps_affected")) in range(thresholds.RECURRENCES)
    return finding.kind in LIVE_KINDS and evidence.get("still_slow", True) and not is_rare


def failure_of(attempt: Attempt) -> Finding:
    who = "" if attempt.first_failed_rank is None else f"rank {attempt.first_failed_rank} failed first: "
    return Finding(
        kind=FAILURE,
        rank=attempt.first_failed_rank,
        message=f"The job failed after {wording.counted(attempt.steps, 'step')}: {who}{attempt.failure}",
        evidence={"attempt": attempt.attempt},
    )


def last_alerts(report: Report) -> list[Finding]:
    """Of a job that has ended."""
    failures = [failure_of(attempt) for attempt in report.attempts if attempt.failure]
    if report.exit_code and not (report.attempts and report.attempts[-1].failure):
        failures.append(failure_with(report.exit_code))
    return [*failures, *(finding for finding in report.findings if finding.kind in LIVE_KINDS)]


def failure_with(status: int, rank: int | None = None) -> Finding:
    who = "The job" if rank is None else f"rank {rank}"
    return Finding(kind=FAILURE, rank=rank, message=f"{who} ended with status {status}.")


class Alerts:
    def __init__(self) -> None:
        self._open: dict[Key, _Open] = {}

    @property
    def findings(self) -> list[Finding]:
        return [each.finding for each in self._open.values()]

    def update(self, verdict: LiveVerdict) -> tuple[list[Finding], list[Finding]]:
        """Returns those that have begun, and those that have ended."""
        current: dict[Key, Finding] = {}
        for finding in filter(is_current, verdict.findings):
            current.setdefault(key_of(finding), finding)  # Of a rank's several, the largest.
        over = {key_of(finding) for finding in verdict.findings if finding.evidence.get("still_slow") is False}
        begun = [finding for key, finding in current.items() if key not in self._open]
        ended = []
        for key, each in list(self._open.items()):
            # Many a delay shows only beside the steps before it. Once those are past, only the pace can tell its end.
            is_faster = (verdict.step_ns or float("inf")) * (1 + thresholds.LEAST_SAVING) < (each.step_ns or 0)
            needs_pace = each.finding.kind in WHERE_THE_TIME_GOES and each.step_ns is not None
            if key not in current and key[0] != HANG and (key in over or is_faster or not needs_pace):
                ended.append(self._open.pop(key).finding)
        for key, finding in current.items():
            self._open[key] = _Open(_since_its_start(finding, self._open.get(key)), verdict.step_ns)
        return begun, ended

    def set_hang(self, hang: Finding | None) -> tuple[list[Finding], list[Finding]]:
        earlier = [self._open.pop(key).finding for key in list(self._open) if key[0] == HANG]
        if hang:
            self._open[key_of(hang)] = _Open(hang, None)
        return ([hang] if hang and not earlier else []), ([] if hang else earlier)


def _since_its_start(finding: Finding, earlier: _Open | None) -> Finding:
    if not earlier or "since_step" not in earlier.finding.evidence:
        return finding
    since = {"since_step": earlier.finding.evidence["since_step"]}
    return msgspec.structs.replace(finding, evidence=finding.evidence | since)
