"""Reads a run, one rank at a time, into all that the report and the findings are made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import msgspec
import numpy as np
import polars as pl

from mpiprof import parallel
from mpiprof.analysis import thresholds
from mpiprof.analysis.model.activity import activity_of
from mpiprof.analysis.model.blame import caused_waits
from mpiprof.analysis.model.events import Events
from mpiprof.analysis.model.matching import NEVER, Matcher, Sides, ints
from mpiprof.analysis.model.periods import (
    Periods,
    Pieces,
    RoundPeriods,
    StepPeriods,
    other_periods,
    rhythm_of,
    step_periods,
)
from mpiprof.analysis.model.replay.graph import Replay
from mpiprof.analysis.model.replay.lanes import Lane, lane_of, sample_of
from mpiprof.analysis.model.resources import Resources
from mpiprof.analysis.model.scope import Scope, scope_of
from mpiprof.analysis.model.spans import Floats, Ints, Mask, Spans, stretches
from mpiprof.analysis.model.stages import stages_of, upstream_of
from mpiprof.analysis.model.statistics.call_sites import CallSites
from mpiprof.analysis.model.statistics.gpu import gpu_figures
from mpiprof.analysis.model.statistics.groups import Groups
from mpiprof.analysis.model.statistics.phases import Phases, phases_of
from mpiprof.analysis.model.statistics.sleeps import Sleeps, sleeps_of
from mpiprof.analysis.model.statistics.totals import Totals
from mpiprof.analysis.model.statistics.traffic import Traffic
from mpiprof.analysis.model.statistics.usage import Usage, usage_of
from mpiprof.analysis.model.time_breakdown import TimeBreakdown, period_at
from mpiprof.analysis.report import GpuFigures
from mpiprof.rundir.manifest import RankInfo
from mpiprof.text.nccl import IN_GRAPHS
from mpiprof.trace import operations
from mpiprof.trace.store import StoredRun
from mpiprof.trace.tables import OWN_TIME, collective_number

_MOST_OPEN, _RANKS_REMEMBERED = 32, 4
_GPU_LOSSES = ("dropped_gpu_events", "incomplete_gpu_trace", "dropped_zero_timestamps", "dropped_impossible_times")


@dataclass(frozen=True)
class RankFacts:
    """What is kept of a rank besides its row of the time breakdown."""

    info: RankInfo
    events: int
    extent_ns: tuple[int, int] | None
    mpi_calls: int
    mpi_ns: int | None
    profiler_ns: int
    open_names: list[str]  # the calls and ranges that never ended, outermost first
    stuck: pl.DataFrame  # the exchanges that it never came out of
    reached: dict[str, int]  # the number of its last collective on each communicator, if the job did not end well
    step_index: np.typing.NDArray[np.int32]  # of its steps among the run's, and the time of each
    step_ns: Ints
    gpu: GpuFigures | None
    usage: Usage
    phases: Phases
    end_ns: int  # the last sign of it
    sleeps: Sleeps | None = None


@dataclass(frozen=True)
class Pauses:
    """The parts of a rank's `Activity` that its samples and ranges are held against."""

    host_blocked: Spans
    unlaunched: Spans


@dataclass(frozen=True, eq=False)
class Job:
    run: StoredRun
    facts: list[RankFacts]  # in the order of the time breakdown's rows
    periods: Periods
    times: TimeBreakdown
    scope: Scope
    totals: Totals
    traffic: Traffic
    matcher: Matcher
    groups: Groups
    call_sites: CallSites
    stages: Ints  # of each row; ranks of one stage are peers
    lanes: list[Lane]
    sample: Mask  # the periods that the lanes hold
    may_have_stages: bool = False  # its ranks send messages, and steps or ranks are lacking to tell who works for whom

    @property
    def has_steps(self) -> bool:
        return isinstance(self.periods, StepPeriods)

    @cached_property
    def has_pace(self) -> bool:
        """Whether its periods are alike, so that one can be compared with another: steps, or even rounds."""
        if not isinstance(self.periods, RoundPeriods) or self.scope.judged.sum() < thresholds.ENOUGH_PERIODS:
            return self.has_steps
        length = np.median(self.times.length[self.scope.rows][:, self.scope.judged], axis=0)
        return bool(np.median(np.abs(np.diff(length))) < thresholds.PLAIN_DELAY * np.median(length))

    @cached_property
    def has_loop(self) -> bool:
        """Without steps, its exchanges have to span most of the run. A few at its end are no loop."""
        length = self.times.length[self.scope.rows]
        in_loop, in_all = (float(part.sum(axis=1).max(initial=0)) for part in (length[:, 1:-1], length))
        return self.has_steps or in_loop > thresholds.MOST * in_all

    @property
    def within_loop(self) -> Mask:
        """The periods that `basis` speaks of."""
        return self.scope.loop | (self.has_steps or not self.has_loop)

    @property
    def basis(self) -> str:
        return "step time" if self.has_steps else "the loop" if self.has_loop else "the run"

    @cached_property
    def is_pipeline(self) -> bool:
        """A rank that deals work out to many is upstream of them too, but is no stage."""
        sizes = np.bincount(self.stages[self.scope.rows])
        return len(sizes) > 1 and bool((sizes == sizes[0]).all())

    @cached_property
    def read_whole(self) -> Mask:
        """The rows of which more than the summaries is known."""
        return np.array([not self.run.overview or bool(facts.events) for facts in self.facts], bool)

    @cached_property
    def few(self) -> Job | None:
        """Of a large job: the ranks that were read whole, as a job of their own."""
        infos = [self.facts[row].info for row in np.flatnonzero(self.read_whole)]
        if not self.run.overview or len(infos) < 2:
            return None
        return read_job(
            replace(self.run, manifest=msgspec.structs.replace(self.run.manifest, ranks=infos), overview=None)
        )

    def comparable(self, peers: Ints) -> Ints:
        """Those that were read whole, if any were."""
        return peers[self.read_whole[peers]] if self.read_whole[peers].any() else peers

    @cached_property
    def own(self) -> Floats:
        """The time in each period that a rank spent on its own work, which no other rank and no clock changes."""
        return self.times.length - self.times.blocked

    @cached_property
    def least_blocked(self) -> Floats:
        """In each period, the time in communication of the rank that had least, and so waited for nobody."""
        least: Floats = (self.times.blocked - self.times.profiler)[self.scope.rows].min(axis=0)
        return least

    @cached_property
    def overlapped(self) -> Mask:
        """Periods in which GPUs may have computed behind their exchanges, with no kernels to show it."""
        rows = self.scope.rows
        hidden: Mask = (self.times.on_gpu & (self.times.kernels == 0))[rows].any(axis=0)
        return hidden

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.lanes, self.times.periods, self.matcher.clocks_agree)

    @cached_property
    def playable(self) -> Mask:
        times, rows = self.times, self.scope.rows
        whole = ~times.calls_lost & (times.unattributed <= (1 - thresholds.CLEAR_COVERAGE) * times.length)
        playable: Mask = self.sample & self.scope.judged & whole[rows].all(axis=0)
        playable &= self.matcher.clocks_are_bounded or not self.traffic.matrix()  # A message's wait takes two clocks.
        for lane in self.lanes:
            playable[lane.in_doubt] = False
        return playable

    @cached_property
    def replay_error(self) -> float | None:
        """How far the unchanged replay is from the measured length, as a share of it."""
        if len(self.scope.rows) < 2 or not self.lanes or not (measured := self.elapsed(self.replay.measured)):
            return None
        return round(abs(self.elapsed(self.replay.unchanged) / measured - 1), 4)

    @property
    def replay_fits(self) -> bool:
        return self.replay_error is not None and self.replay_error <= thresholds.REPLAY_FIT

    def elapsed(self, lengths: Floats, periods: Mask | None = None) -> float:
        """By default of the playable periods. A job lasts as long as its longest rank."""
        periods = self.playable if periods is None else periods
        return float(lengths[self.scope.rows][:, periods].sum(axis=1).max(initial=0))

    @cached_property
    def caused(self) -> Floats:
        return caused_waits(self.times, self.scope, self.own)

    @cached_property
    def pauses(self) -> Callable[[int], Pauses]:
        """For a row. It reads the rank again, so it is for the few that a finding is about."""

        @lru_cache(_RANKS_REMEMBERED)
        def of_row(row: int) -> Pauses:
            rank, matcher = int(self.times.ranks[row]), self.matcher
            activity = activity_of(Events(self.run, rank), matcher.match(rank, matcher.read(rank)))
            return Pauses(activity.host_blocked, activity.unlaunched)

        return of_row

    def starved_ns(self, row: int, periods: Mask, peers: Sequence[int]) -> float:
        """How much longer than its peers' a rank's GPU stood idle for want of work.

        A host that waits for its own GPU enqueues late too, but leaves it busy. A sample of that covers many steps, so
        the peers' idle time counts only as far as they were not late themselves in other steps.
        """
        times, rows = self.times, [row, *peers]
        late = times.unlaunched[rows] - np.median(times.unlaunched[peers], axis=0)
        use, late_ns = times.gpu_use[rows], float(late[0, periods].sum())
        known = self.scope.judged & np.isfinite(use).all(axis=0)
        shares_a_gpu = len({self.facts[each].info.gpu for each in rows}) < len(rows)
        if 2 * (known & periods).sum() <= periods.sum() or shares_a_gpu:
            return late_ns
        idle = ((1 - use) * times.length[rows])[:, known].sum(axis=1)
        their_turns = (late[1:] - late[0]).clip(0)[:, known].sum(axis=1)
        return min(late_ns, float(idle[0] - np.median((idle[1:] - their_turns).clip(0))))

    def share(self, time_ns: float, periods: Mask, besides_ns: float = 0) -> float:
        """Of the wall time of `periods`, or of the whole run if it has no loop, without mpiprof's."""
        rows, times = self.scope.rows, self.times
        if self.has_steps:
            whole = times.length[rows][:, periods].sum(axis=1) - self._added_by_tracer_ns(periods)
        else:
            whole = (times.total - times.profiler)[rows][:, periods | (not self.has_loop)].sum(axis=1)
        return round(float(np.clip(time_ns / max(whole.max(initial=0) + besides_ns, 1), 0, 1)), 4)

    def _added_by_tracer_ns(self, periods: Mask) -> float:
        effect, traced = self.scope.tracer_effect, self.scope.traced
        # Figures from the window alone are all slowed alike.
        if (
            effect is None
            or effect.inside_ns < (1 + thresholds.DISTORTING) * effect.outside_ns
            or traced[periods].all()
        ):
            return 0
        steps = self.times.steps[self.scope.rows[0], periods & traced].sum()
        return float(steps * (effect.inside_ns - effect.outside_ns))

    def steps_in(self, index: Ints) -> list[tuple[int, int]]:
        """The first and last step of each unbroken stretch of these periods."""
        if not isinstance(self.periods, StepPeriods):
            return []
        numbers, group = self.periods.numbers, self.periods.group
        firsts, lasts = numbers[index * group], numbers[np.minimum((index + 1) * group, len(numbers)) - 1]
        counts = self.times.steps[:, index].max(axis=0).astype(np.int64)
        return stretches(firsts, np.maximum(lasts, firsts + counts - 1))


def read_job(run: StoredRun) -> Job:
    """Goes through the ranks twice: to learn who came last to each collective, then to account for their time."""
    infos = sorted(run.manifest.ranks, key=lambda info: info.rank)
    dropped = any(run.paths("gaps", [info.rank]) or _lacks_gpu_work(info) for info in infos)
    matcher, by_step = Matcher(run), step_periods(run)
    in_period = np.zeros((2, by_step.count if by_step else 0), np.int64)  # sides, and ranks that have any
    rhythms = []
    ranks = [info.rank for info in infos]
    for info, exchanges in zip(infos, parallel.each(matcher.read, ranks, run.memory_bytes), strict=True):
        matcher.learn(info.rank, exchanges)
        if by_step:
            counts = np.bincount(by_step.period_of(ints(exchanges["step"].drop_nulls())), minlength=by_step.count)
            in_period += np.array([counts, counts > 0])
        else:
            rhythms.append(rhythm_of(exchanges))
    periods = by_step or other_periods(rhythms, dropped, run.manifest.imported)
    if by_step:
        sample = sample_of(in_period[0] * (in_period[1] == in_period[1].max()))
    else:
        sample = sample_of(np.full(periods.count, sum(each.exchanges for each in rhythms) // periods.count))

    times, totals, groups = TimeBreakdown(ranks, periods.count), Totals(), Groups(periods.count)
    call_sites = CallSites(run)
    lanes: list[Lane] = []
    upstream: dict[int, int] = {}
    traffic = Traffic(max([run.manifest.size, *(info.rank + 1 for info in infos)]))

    def load(rank: int) -> tuple[Events, pl.DataFrame, Resources]:
        return Events(run, rank), matcher.read(rank), Resources(run, rank)

    def account_for(row: int, events: Events, exchanges: pl.DataFrame, resources: Resources) -> RankFacts:
        info = infos[row]
        sides = matcher.match(info.rank, exchanges)
        activity = activity_of(events, sides)
        host = periods.pieces(events, sides.table)
        lane = host.on_gpu(sides, by_step.numbers) if by_step else host
        # A host may be far ahead. NCCL's own times cover the whole run, but a tracer's kernels only a merged one.
        is_ahead = run.manifest.imported and lane.total_ns > (1 + thresholds.DISTORTING) * host.total_ns
        shown = lane if is_ahead or (sides.table["kind"] == "nccl").any() else host
        phases = phases_of(events, host, shown, by_step is not None)
        activity = replace(activity, input=activity.input - phases.evaluation)
        times.enter_time(row, host, lane, shown, events, activity, phases.checkpoint | phases.evaluation)
        times.enter_work(row, host.as_enqueued(sides, by_step.numbers) if by_step else host, activity)
        times.enter_exchanges(row, lane, sides, activity)
        times.enter_waits(row, lane, activity.waits)
        times.enter_resources(row, resources)
        if matcher.has_launches[info.rank]:
            times.enter_launches(row, host, matcher.launches(info.rank))
        if run.paths("gaps", [info.rank]):
            times.enter_gaps(row, run.scan("gaps", [info.rank]).collect(), periods)
        if by_step and len(events.summaries):
            times.enter_summaries(row, events.summaries, by_step)
        if IN_GRAPHS in info.warning_codes:
            times.untimed[row] = ~times.in_window[row]
        totals.add(info.rank, events)
        call_sites.add(events, sides, has_exact="call_sites" in info.tables)
        traffic.add(info.rank, sides)
        routes = groups.add(info, sides, activity, period_at(lane, sides.start))
        lanes.append(lane_of(info.rank, lane, sample, sides, activity, routes))
        upstream[info.rank] = upstream_of(sides, activity.blocked, len(infos))
        facts = facts_of(info, events, sides, shown, resources, phases, run.manifest.exit_code != 0)
        # Where calls were dropped, a sleep in one of them would pass for any other.
        samples = events.samples.filter(pl.col("start_ns") >= times.stop[row, times.calls_lost[row]].max(initial=NEVER))
        return replace(facts, sleeps=sleeps_of(samples, phases.loop_ns, activity, bool(sides.on_gpu.any())))

    facts = [account_for(row, *tables) for row, tables in enumerate(parallel.each(load, ranks, run.memory_bytes))]
    times.split_summarised()
    scope = scope_of(times, periods, run.manifest.imported)
    stages = stages_of(upstream)
    # Without steps, a wavefront or a chain of halos looks like a pipeline too.
    in_doubt = by_step is None and bool(stages.any())
    parts = totals, traffic, matcher, groups, call_sites
    return Job(run, facts, periods, times, scope, *parts, stages * (not in_doubt), lanes, sample, in_doubt)


def facts_of(
    info: RankInfo, events: Events, sides: Sides, pieces: Pieces, resources: Resources, phases: Phases, has_failed: bool
) -> RankFacts:
    all_calls = events.rows("mpi")
    calls = all_calls[~events.doing(all_calls, operations.INIT, operations.FINALIZE)]
    busy = events.column("busy_ns", calls)
    nested = events.rows("mpi", "nvtx", "op")
    still_open = nested[events.table["unfinished"].to_numpy()[nested]]
    last_call = events.start[still_open].max(initial=NEVER)
    in_background = (sides.table["background"] & sides.table["collective"]).to_numpy()
    never_ended = sides.table.filter((sides.end == NEVER) & ((sides.entry == last_call) | in_background))
    # The first piece holds the start-up.
    steady = (int(pieces.start[min(1, len(pieces.start) - 1)]), int(pieces.end[-1])) if len(pieces.start) else (0, 0)
    return RankFacts(
        info=info,
        events=len(events.start),
        extent_ns=(int(events.start.min()), int(events.end.max())) if len(events.start) else None,
        mpi_calls=int(events.column("count", calls).sum()),
        mpi_ns=int(np.where(busy == NEVER, (events.end - events.start)[calls], busy).sum()) if len(all_calls) else None,
        profiler_ns=events.spans(events.rows(OWN_TIME)).total_ns,
        open_names=events.table["name"].gather(still_open[-_MOST_OPEN:]).to_list(),
        stuck=never_ended.filter(attempt=info.attempt).head(_MOST_OPEN),
        reached=_reached(sides, info) if has_failed else {},
        step_index=pieces.index.astype(np.int32),
        step_ns=(pieces.end - pieces.start) // pieces.steps,
        gpu=gpu_figures(events, _lacks_gpu_work(info)),
        usage=usage_of(resources, *steady),
        phases=phases,
        end_ns=max(int(events.end.max(initial=0)), resources.end_ns),
    )


def _lacks_gpu_work(info: RankInfo) -> bool:
    return any(loss.startswith(_GPU_LOSSES) for loss in info.losses)


def _reached(sides: Sides, info: RankInfo) -> dict[str, int]:
    collectives = sides.table.lazy().filter("collective", attempt=info.attempt).drop_nulls(["comm", "seq"])
    return dict(collectives.group_by("comm").agg(collective_number().max()).collect().iter_rows())
