"""Transfers are slow. Where the slow groups meet in one rank, it is that rank's link."""

from __future__ import annotations

from collections.abc import Iterator

from mpiprof.analysis.findings.straggler import when, who
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.report import SLOW_NETWORK, STRAGGLER, Finding
from mpiprof.analysis.stragglers.lateness import STEADY, pattern_of
from mpiprof.analysis.stragglers.network import slow_transfers
from mpiprof.text import formats, wording

_NAMED, _LISTED = 3, 100
_IN_SUMMARIES = (
    "Only summaries cover those steps. They cannot tell which link it is, nor rule out a straggler that changes within "
    "each step."
)
_UNTIMED = "These transfers are not timed one by one, so mpiprof cannot tell which link it is, or whether they grew."


def find(job: Job) -> Iterator[Finding]:
    if not (slow := slow_transfers(job)):
        return
    pattern = pattern_of(slow.late, job.scope.judged)
    words, timing = when(job, slow.late, pattern == STEADY)
    delay_ns = (slow.delay_ns if slow.saving_ns is None else slow.saving_ns) / timing.get("steps_affected", 1)
    cost = None if slow.saving_ns is None else job.share(slow.saving_ns, job.scope.judged)
    price = "" if cost is None else f", {'up to ' * slow.is_upper_bound}{cost:.0%} of {job.basis}"
    groups = sorted({(route.name, tuple(sorted(route.ranks))) for route in slow.routes})
    named = "; ".join(f"{name} ({wording.ranks(ranks)})" for name, ranks in groups[:_NAMED])
    named += f"; and {len(groups) - _NAMED:,} more" * (len(groups) > _NAMED)
    delay, slower = formats.duration(delay_ns, brief=True), f"take {slow.times_slower:.1f} times as long as they should"
    evidence = {"groups": [{"name": name, "ranks": list(ranks)} for name, ranks in groups[:_LISTED]], **timing}
    evidence |= {"delay_ns": round(delay_ns), "cost_is_upper_bound": slow.is_upper_bound}
    common = set(job.run.ranks).intersection(*(route.ranks for route in slow.routes))
    if len(common) == 1 and len(groups) > 1:
        rank = common.pop()
        yield Finding(
            kind=STRAGGLER,
            rank=rank,
            cause="link",
            cost_fraction=cost,
            message=f"{who(job, [job.times.ranks.tolist().index(rank)])} by {delay}{words}{price}. Its link is slow: "
            f"transfers {slower} in groups that share only this rank: {named}.",
            remedy="Check that rank's NVLink, PCIe link and network adapter, or leave its host out.",
            evidence=evidence | {"pattern": pattern, "ranks": [rank], "host": None, "range": None},
        )
        return
    message = f"The network is slow: transfers in {named} {slower}, which adds {delay}{words}{price}. "
    message += "No one rank explains it."
    if not groups:
        message = (
            f"The network seems slow: every rank is blocked for {slow.times_slower:.1f} times as long as usual, which "
            f"adds {delay}{words}{price}. "
        )
        message += _IN_SUMMARIES if job.times.calls_lost[:, slow.late].any() else _UNTIMED
    yield Finding(
        kind=SLOW_NETWORK,
        cost_fraction=cost,
        message=message,
        remedy="Check the links among the ranks and other jobs' traffic on them, with a bandwidth test.",
        evidence=evidence,
    )
