"""The time of every rank in every period, by what it went to. All that compares ranks starts from here."""

from __future__ import annotations

import numpy as np
import polars as pl

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.activity import Activity, Waits
from mpiprof.analysis.model.events import Events
from mpiprof.analysis.model.matching import NEVER, NOBODY, Sides, ints
from mpiprof.analysis.model.periods import Periods, Pieces, StepPeriods
from mpiprof.analysis.model.resources import Resources
from mpiprof.analysis.model.spans import Floats, Ints, Mask, Spans
from mpiprof.rundir.paths import RANGES_JOURNAL, STEPS_JOURNAL
from mpiprof.trace import counter_names, operations
from mpiprof.trace.overview import Overview
from mpiprof.trace.tables import OWN_TIME, TRACER_WINDOW

_IS_DEALT = pl.col("role").eq_missing("recv") | pl.col("operation").is_in([operations.ALL_TO_ALL, operations.SEND_RECV])


class TimeBreakdown:
    """Arrays of `[row of a rank][period]`. Times are in nanoseconds."""

    def __init__(self, ranks: list[int], periods: int) -> None:
        self.ranks = np.array(ranks, np.int64)

        def zeros() -> Floats:
            return np.zeros((len(ranks), periods))

        self.start, self.stop = zeros().astype(np.int64), zeros().astype(np.int64)
        self.steps = zeros()
        self.broken = zeros().astype(bool)  # it did not finish, or its length is not known
        self.calls_lost, self.ranges_lost = zeros().astype(bool), zeros().astype(bool)
        self.unseen = zeros().astype(bool)  # calls were lost, and no summary has their time
        self.untimed = zeros().astype(bool)  # it launched exchanges on its GPU, and nothing timed them there
        self.meets = zeros().astype(bool)
        self.on_gpu = zeros().astype(bool)  # it met the others on its GPU
        self.in_window = zeros().astype(bool)  # and only a tracer's kernels show that

        # Inside steps. What is left of `total` was compute on the host, or an idle GPU.
        self.total = zeros()
        self.gpu_compute, self.waiting, self.transfer = zeros(), zeros(), zeros()
        self.other, self.input, self.input_ops, self.traced = zeros(), zeros(), zeros(), zeros()

        # From each step's start to the next one's. Where ranks meet on their GPUs, these are the GPU's steps.
        self.length = zeros()
        self.blocked = zeros()  # in communication that no compute hid, or in mpiprof
        self.unmatched = zeros()  # the part of that in exchanges whose other sides are missing
        self.unattributed = zeros()  # the part that may be a wait, but for no rank that is known
        self.polling = zeros()  # not blocked, but perhaps only waiting
        self.kernels, self.in_kernels, self.unlaunched = zeros(), zeros(), zeros()
        self.gpu_start, self.gpu_stop = zeros().astype(np.int64), zeros().astype(np.int64)
        self.in_mpi, self.profiler = zeros(), zeros()

        # The host's work for those, in which causes are looked for.
        self.work_start, self.work_stop = zeros().astype(np.int64), zeros().astype(np.int64)
        self.collecting, self.fetching = zeros(), zeros()
        self.cpu, self.cpu_wait, self.input_size = zeros(), zeros(), zeros() + np.nan  # NaN where not known
        self.gpu_use = zeros() + np.nan  # as a share

        self.tiny_allreduces, self.in_tiny_allreduces = zeros(), zeros()
        self.dealt = zeros()  # the bytes that other ranks sent to its GPU in particular
        self.held = zeros()  # this rank's waits
        self.awaited = zeros().astype(np.int32) + NOBODY  # the row that it waited longest for
        self.inflicted = zeros()  # all other ranks' waits for this one
        self.worst_inflicted = zeros()  # those of the rank that waited longest for it

    @property
    def periods(self) -> int:
        return int(self.steps.shape[1])

    def enter_time(
        self, row: int, host: Pieces, lane: Pieces, shown: Pieces, events: Events, activity: Activity, stalls: Spans
    ) -> None:
        """`lane` has the steps where the rank met the others, and `shown` those that the breakdown is of."""

        def summed(values: Ints) -> Floats:
            return np.bincount(host.period, values, self.periods).astype(float)

        def in_steps(spans: Spans) -> Floats:
            return summed(spans.within(shown.start, shown.end))

        def until_next(spans: Spans, pieces: Pieces) -> Floats:
            return summed(spans.within(pieces.start, pieces.stop))

        _enter_bounds(self.start[row], self.stop[row], host)
        _enter_bounds(self.gpu_start[row], self.gpu_stop[row], lane)
        self.steps[row] = summed(host.steps)
        self.broken[row, host.period[~lane.finished]] = True
        self.total[row], self.length[row] = summed(shown.end - shown.start), summed(lane.stop - lane.start)

        # A moment goes to the first of these that covers it, so the parts sum to the whole.
        profiler = events.spans(events.rows(OWN_TIME))
        # A host that is ahead of its GPU loses nothing by what it does.
        other, fetching = (
            spans if shown is host else spans & activity.unlaunched
            for spans in (profiler | activity.collecting | stalls, activity.input)
        )
        covered, so_far = activity.gpu_compute, in_steps(activity.gpu_compute)
        self.gpu_compute[row] = so_far
        for part, spans in (
            (self.waiting, activity.waiting),
            (self.transfer, activity.blocked),
            (self.other, other),
            (self.input, fetching),
        ):
            covered |= spans
            part[row] = in_steps(covered) - so_far
            so_far = so_far + part[row]

        held_up = profiler - activity.gpu_compute if shown is host else profiler & activity.unlaunched
        self.blocked[row] = until_next(activity.blocked | held_up, lane)
        self.in_kernels[row], self.unlaunched[row] = (
            until_next(spans, lane) for spans in (activity.gpu_compute, activity.unlaunched)
        )
        launched = lane.at(events.start[events.rows("kernel")])
        self.kernels[row] = np.bincount(lane.period[launched[launched >= 0]], minlength=self.periods)
        self.in_mpi[row], self.profiler[row] = until_next(activity.in_mpi, host), until_next(profiler, host)
        self.input_ops[row] = in_steps(activity.input_ops)
        self.traced[row] = summed(events.spans(events.rows(TRACER_WINDOW)).within(host.start, host.end))

    def enter_work(self, row: int, work: Pieces, activity: Activity) -> None:
        _enter_bounds(self.work_start[row], self.work_stop[row], work)
        collecting = activity.collecting
        for part, spans in ((self.collecting, collecting), (self.fetching, activity.input - collecting)):
            part[row] = np.bincount(work.period, spans.within(work.start, work.stop), self.periods)

    def enter_exchanges(self, row: int, pieces: Pieces, sides: Sides, activity: Activity) -> None:
        period = period_at(pieces, sides.start)
        lost = activity.blocks & ~sides.matched & sides.table["comm_size"].ne_missing(1).to_numpy()
        # Only the last to arrive is known of a collective, and these need just some of the others.
        partial = sides.table["operation"].is_in([operations.NEIGHBOR, operations.SCAN]).to_numpy()
        unmatched, unattributed = (
            (Spans.of(activity.begin[rows], sides.end[rows]) - activity.gpu_compute) | activity.one_sided
            for rows in (lost, lost | (activity.blocks & partial & (sides.ready == NEVER)))
        )
        parts = (self.unmatched, unmatched), (self.unattributed, unattributed), (self.polling, activity.polling)
        for part, spans in parts:
            part[row] = np.bincount(pieces.period, spans.within(pieces.start, pieces.stop), self.periods)
        self.meets[row, period[period >= 0]] = True
        self.on_gpu[row, period[(period >= 0) & sides.on_gpu]] = True
        self.in_window[row, period[(period >= 0) & (sides.table["kind"] == "kernel").to_numpy()]] = True
        size = ints(sides.table["bytes"])
        if sides.on_gpu.any():
            dealt = sides.on_gpu & (period >= 0) & sides.table.select(_IS_DEALT).to_series().to_numpy()
            self.dealt[row] = np.bincount(period[dealt], size[dealt].clip(0), self.periods)
        tiny = (period >= 0) & (size >= 0) & (size <= thresholds.TINY_ALLREDUCE_BYTES) & (sides.end != NEVER)
        if tiny.any():
            unfused = pl.col("operation").eq_missing(operations.ALL_REDUCE) & ~pl.col("fused")
            tiny &= sides.table.select(unfused).to_series().to_numpy()
            self.tiny_allreduces[row] = np.bincount(period[tiny], minlength=self.periods)
            inside = Spans.of(sides.entry[tiny], sides.end[tiny]).within(pieces.start, pieces.stop)
            self.in_tiny_allreduces[row] = np.bincount(pieces.period, inside, self.periods)

    def enter_waits(self, row: int, pieces: Pieces, waits: Waits) -> None:
        period = period_at(pieces, waits.start)
        awaited = np.minimum(np.searchsorted(self.ranks, waits.awaited), len(self.ranks) - 1)
        counts = (period >= 0) & (self.ranks[awaited] == waits.awaited)
        cells, cell_of = np.unique((awaited * self.periods + period)[counts], return_inverse=True)
        time = np.bincount(cell_of, (waits.end - waits.start)[counts])
        order = np.argsort(time)
        (awaited, period), time = np.divmod(cells[order], self.periods), time[order]
        self.held[row] = np.bincount(period, time, self.periods)
        self.awaited[row, period] = awaited
        self.inflicted[awaited, period] += time
        self.worst_inflicted[awaited, period] = np.maximum(self.worst_inflicted[awaited, period], time)

    def enter_resources(self, row: int, resources: Resources) -> None:
        self.cpu[row] = resources.mean_over(counter_names.CPU, self.work_start[row], self.work_stop[row])
        self.cpu_wait[row] = resources.mean_over(counter_names.CPU_WAIT, self.work_start[row], self.work_stop[row])
        self.gpu_use[row] = resources.mean_over(counter_names.GPU_USE, self.gpu_start[row], self.gpu_stop[row]) / 100

    def enter_launches(self, row: int, host: Pieces, launched: Ints) -> None:
        period = period_at(host, launched)
        self.untimed[row, period[period >= 0]] = True
        self.untimed[row] &= ~self.in_window[row]

    def enter_gaps(self, row: int, gaps: pl.DataFrame, periods: Periods) -> None:
        summarised = isinstance(periods, StepPeriods) and periods.summarised
        for source, start_ns, end_ns in gaps.select("source", "start_ns", "end_ns").iter_rows():
            touched = (np.maximum(self.stop[row], self.gpu_stop[row]) > start_ns) & (self.start[row] <= end_ns)
            if source == STEPS_JOURNAL:
                self.broken[row] |= touched & (not summarised)
            else:
                (self.ranges_lost if source == RANGES_JOURNAL else self.calls_lost)[row] |= touched
        self.unseen[row] = self.calls_lost[row]
        if not isinstance(periods, StepPeriods):
            self.broken[row] |= self.calls_lost[row]

    def enter_summaries(self, row: int, table: pl.DataFrame, periods: StepPeriods) -> None:
        """They stand in for the events that were dropped."""
        period = periods.period_of(ints(table["step"]))

        def summed(column: str) -> Floats:
            return np.bincount(period, table[column].cast(pl.Float64).to_numpy(), self.periods).astype(float)

        self.input_size[row, period] = summed("input_size")[period]
        missed = np.nan_to_num(summed("input_ns") - self.fetching[row]).clip(0) * self.ranges_lost[row]
        self.fetching[row] += missed
        self.input[row] += missed * ~self.on_gpu[row]
        blocked = np.fmax(summed("blocked_ns"), summed("gpu_comm_ns"))
        lost = self.calls_lost[row] & np.isfinite(blocked) & periods.summarised
        if not lost.any():
            return
        self.unseen[row, lost], self.on_gpu[row, lost] = False, summed("gpu_comm_ns")[lost] > 0
        self.untimed[row] &= ~(lost & self.on_gpu[row])  # A launch may outlive the record of its operation.
        self.total[row, lost] = summed("dur_ns")[lost]
        # What a host does between two steps holds the others up too.
        on_host = self.stop[row] - self.start[row]
        self.length[row, lost] = np.where(self.on_gpu[row], self.total[row], np.fmax(self.total[row], on_host))[lost]
        for part, column in ((self.fetching, "input_ns"), (self.collecting, "gc_ns"), (self.profiler, "own_ns")):
            part[row, lost] = np.fmax(part[row], summed(column))[lost]
        self.blocked[row, lost] = (blocked + self.profiler[row])[lost]
        self.in_mpi[row, lost] = np.nan_to_num(summed("blocked_ns"))[lost] * self.in_mpi[row].any()
        self.unmatched[row, lost] = self.unattributed[row, lost] = self.gpu_compute[row, lost] = 0

    def enter_overview(self, overview: Overview) -> None:
        """In place of all events."""
        sums = overview.sums
        self.steps, self.total, self.length = sums["count"], sums["dur_ns"], sums["length_ns"]
        self.start = self.work_start = self.gpu_start = overview.start_ns
        self.stop = self.work_stop = self.gpu_stop = overview.start_ns + self.length.astype(np.int64)
        self.broken = self.steps < self.steps.max(axis=0)
        self.calls_lost[:], self.unseen, self.on_gpu = True, np.isnan(sums["blocked_ns"]), sums["gpu_comm_ns"] > 0
        self.fetching, self.collecting, self.profiler, blocked = (
            np.nan_to_num(sums[name]) for name in ("input_ns", "gc_ns", "own_ns", "blocked_ns")
        )
        self.blocked = np.maximum(blocked, sums["gpu_comm_ns"]) + self.profiler
        self.input_size = sums["input_size"]

    def enter_gpu_steps(self, length: Floats) -> None:
        """One GPU's stand for all, since they keep in step."""
        known = length > 0
        self.total[:, known] = (self.total - self.length)[:, known].clip(-length[known]) + length[known]
        self.length[:, known] = length[known]

    def split_summarised(self) -> None:
        """A summary has only the time blocked. The rank with the least of it was transferring, and the rest waited."""
        lost = (self.calls_lost & ~self.unseen).any(axis=0)
        self._as_on_gpus(lost & self.on_gpu.all(axis=0) & ~self.broken.any(axis=0))
        self.blocked = np.where(self.calls_lost, np.minimum(self.blocked, self.length), self.blocked)
        blocked = np.minimum(self.blocked - self.profiler, self.total)[:, lost].clip(0)
        self.transfer[:, lost] = blocked.min(axis=0, initial=np.inf)
        self.waiting[:, lost] = blocked - self.transfer[:, lost]
        left = self.total[:, lost] - blocked
        self.gpu_compute[:, lost] = 0
        self.other[:, lost] = np.minimum((self.profiler + self.collecting)[:, lost], left)
        # A GPU loses no more by its host's input than it stands idle. Only some ranks' samples may have been read.
        idle = np.nan_to_num(1 - np.fmax.reduce(self.gpu_use[:, lost], axis=0, initial=np.nan)) * self.length[:, lost]
        fetching = np.minimum(self.fetching[:, lost], np.where(self.on_gpu[:, lost], idle, np.inf))
        self.input[:, lost] = np.minimum(fetching, left - self.other[:, lost])

    def _as_on_gpus(self, periods: Mask) -> None:
        """A summary has its host's length, and a host runs ahead by turns. The GPUs keep in step with each other, and
        end a step no sooner than their hosts do, or than its exchanges allow."""
        if periods.any():
            least = np.cumsum((self.blocked - self.profiler)[:, periods].max(axis=0))
            lead = np.cumsum(np.median(self.length[:, periods], axis=0)) - least
            length = np.zeros(self.periods)
            length[periods] = np.diff(least + np.maximum.accumulate(lead.clip(0)), prepend=0)
            self.enter_gpu_steps(length)


def _enter_bounds(start: Ints, stop: Ints, pieces: Pieces) -> None:
    start[pieces.period[::-1]], stop[pieces.period] = pieces.start[::-1], pieces.stop


def period_at(pieces: Pieces, times: Ints) -> Ints:
    """-1 for a time outside every period."""
    return np.append(pieces.period, -1)[pieces.at(times)]
