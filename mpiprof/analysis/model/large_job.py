"""A job of so many ranks that most are known only by their summaries. Events say why, for the few that have tables."""

from __future__ import annotations

import numpy as np
import polars as pl

from mpiprof.analysis.model.events import Events
from mpiprof.analysis.model.job import Job, RankFacts, facts_of
from mpiprof.analysis.model.matching import NEVER, Matcher, Sides, ints
from mpiprof.analysis.model.periods import Pieces, StepPeriods
from mpiprof.analysis.model.resources import Resources
from mpiprof.analysis.model.scope import scope_of
from mpiprof.analysis.model.spans import Floats, Spans
from mpiprof.analysis.model.statistics.call_sites import CallSites
from mpiprof.analysis.model.statistics.groups import Groups
from mpiprof.analysis.model.statistics.phases import Phases, phases_of
from mpiprof.analysis.model.statistics.totals import Totals
from mpiprof.analysis.model.statistics.traffic import Traffic
from mpiprof.analysis.model.statistics.usage import Usage
from mpiprof.analysis.model.time_breakdown import TimeBreakdown
from mpiprof.rundir.manifest import RankInfo
from mpiprof.text.nccl import IN_GRAPHS
from mpiprof.trace.overview import Overview
from mpiprof.trace.store import StoredRun

_NEVER = Spans.none()
_NO_USAGE = Usage(None, None, None, {}, [], {})
_NO_PHASES = Phases(None, _NEVER, _NEVER, _NEVER, _NEVER, _NEVER, {}, 0)
_NOTHING = pl.DataFrame()


def read_large_job(run: StoredRun, overview: Overview) -> Job:
    infos, periods = run.manifest.ranks, StepPeriods(overview.numbers, 1, summarised=True)
    times, totals = TimeBreakdown(overview.ranks, periods.count), Totals()
    matcher, call_sites = Matcher(run), CallSites(run)
    whole = [row for row, info in enumerate(infos) if run.paths("events", [info.rank])]
    for row in whole:
        overview.enter(row, run.step_rows(infos[row].rank))  # These are on the clock of its events.
    times.enter_overview(overview)
    facts = [_summed_up(info, times, row) for row, info in enumerate(infos)]
    has_messages = False
    for row in whole:
        info = infos[row]
        events, exchanges, resources = Events(run, info.rank), matcher.read(info.rank), Resources(run, info.rank)
        matcher.learn(info.rank, exchanges)
        sides, pieces = matcher.match(info.rank, exchanges), _pieces(times, row)
        in_steps = exchanges.select("step", "collective").drop_nulls()  # Weights may be dealt out once.
        has_messages |= 2 * in_steps.filter(~pl.col("collective"))["step"].n_unique() > in_steps["step"].n_unique()
        times.enter_resources(row, resources)
        times.enter_gpu_steps(_gpu_steps(sides, periods))
        totals.add(info.rank, events)
        call_sites.add(events, sides, has_exact="call_sites" in info.tables)
        facts[row] = facts_of(info, events, sides, pieces, resources, phases_of(events, pieces, pieces, True), False)
        if matcher.has_launches[info.rank]:  # What is true of its NCCL is true of the others'.
            may_be_dropped = bool(run.paths("gaps", [info.rank])) and IN_GRAPHS not in info.warning_codes
            times.untimed |= ~(times.on_gpu & may_be_dropped)
    if any(each.mpi_calls for each in facts):
        times.in_mpi = np.nan_to_num(overview.sums["blocked_ns"])
    times.split_summarised()
    scope, stages = scope_of(times, periods, run.manifest.imported), np.zeros(len(infos), np.int64)
    parts = Traffic(run.manifest.size), matcher, Groups(periods.count), call_sites
    return Job(
        run, facts, periods, times, scope, totals, *parts, stages, [], np.zeros(periods.count, bool), has_messages
    )


def _gpu_steps(sides: Sides, periods: StepPeriods) -> Floats:
    """Each period's length on this rank's GPU, or NaN. The summaries have the hosts', which may be far ahead."""
    steps, ends = ints(sides.table["step"]), np.full(periods.count, np.nan)
    rows = (sides.table["kind"] == "nccl").to_numpy() & (sides.end != NEVER) & (steps >= periods.numbers[0])
    period = periods.period_of(steps[rows])
    np.fmax.at(ends, period, sides.end[rows])
    counts = np.bincount(period, minlength=periods.count)
    ends[(np.append(counts[1:], 0) == 0) & (counts < np.roll(counts, 1))] = np.nan  # The records stop in its middle.
    return np.diff(ends, prepend=np.nan)


def _pieces(times: TimeBreakdown, row: int) -> Pieces:
    (index,) = np.nonzero(times.steps[row])
    start, steps = times.start[row, index], times.steps[row, index].astype(np.int64)
    end = start + times.total[row, index].astype(np.int64)
    # A block's time between steps is spread over it, so none of it is put at its end.
    return Pieces(index, index, start, end, end, steps, ~times.broken[row, index])


def _summed_up(info: RankInfo, times: TimeBreakdown, row: int) -> RankFacts:
    (index,) = np.nonzero(times.steps[row])
    return RankFacts(
        info=info,
        events=0,
        extent_ns=None,
        mpi_calls=0,
        mpi_ns=None,
        profiler_ns=int(times.profiler[row].sum()),
        open_names=[],
        stuck=_NOTHING,
        reached={},
        step_index=index.astype(np.int32),
        step_ns=(times.total[row, index] // times.steps[row, index]).astype(np.int64),
        gpu=None,
        usage=_NO_USAGE,
        phases=_NO_PHASES,
        end_ns=0,
    )
