"""Cuts every rank's time into the same numbered periods, in which ranks can be compared.

A period is a step. In a run without steps it is one round of the exchange that repeats most, or failing that an equal
share of the run. In a long run it is several of these.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from statistics import median_high

import numpy as np
import polars as pl

from mpiprof.analysis.model.events import Events
from mpiprof.analysis.model.matching import NEVER, Sides, ints
from mpiprof.analysis.model.spans import Floats, Ints, Mask, Spans
from mpiprof.analysis.thresholds import ENOUGH_PERIODS, JITTER_NS, MOST, PLAIN_DELAY
from mpiprof.trace import operations
from mpiprof.trace.store import StoredRun

_MOST_PERIODS = 20_000
_MOST_CELLS = 500_000  # of ranks by periods
_SLICES = 20
_EXCHANGES_A_SLICE = 4
_LONGEST_CYCLE, _ROUNDS_COMPARED = 64, 2000


@dataclass(frozen=True)
class Pieces:
    """One rank's steps, or what stands for them."""

    index: Ints  # among the run's steps
    period: Ints
    start: Ints
    end: Ints
    stop: Ints  # the start of the next: what a rank does between two steps holds the others up too
    steps: Ints  # how many each stands for
    finished: Mask

    @property
    def total_ns(self) -> int:
        return int((self.stop - self.start).sum())

    def at(self, times: Ints) -> Ints:
        """The piece that each time is in, or -1."""
        if not len(self.start):
            return np.full(len(times), -1)
        latest = np.searchsorted(self.start, times, side="right") - 1
        return np.where((latest >= 0) & (times < self.stop[latest]), latest, -1)

    def on_gpu(self, sides: Sides, numbers: Ints) -> Pieces:
        """The same steps as the GPU went through them, which may be long after the host: each ends with its last
        exchange there. `numbers` are those of the run's steps."""
        pieces = self._until_last(sides, sides.end, numbers)
        timed = (sides.table["kind"] == "nccl").to_numpy() & (sides.end != NEVER)
        enqueued = ints(sides.table["enqueue_ns"])
        return pieces._after_backlog(sides, enqueued)._evened(sides.start[timed], enqueued[timed])

    def _after_backlog(self, sides: Sides, enqueued: Ints) -> Pieces:
        """A capture may begin while the GPU is still at earlier steps, whose launches it lacks."""
        launched = sides.start[sides.on_gpu & (enqueued != NEVER)]
        if not len(launched) or not len(self.start):
            return self
        done = sides.end[sides.on_gpu & (sides.start < launched[0])].max(initial=NEVER)
        return replace(self, start=np.append(np.clip(done, self.start[0], self.stop[0]), self.start[1:]))

    def _evened(self, starts: Ints, enqueued: Ints) -> Pieces:
        """Where only some steps have an exchange, the work that was queued before it is shared among the steps since
        the last one."""
        at = self.at(starts)
        meets, first = np.unique(at[at >= 0], return_index=True)
        counts = np.diff(meets, prepend=-1)
        if not (counts > 1).any():
            return self
        starts, enqueued = starts[at >= 0][first], enqueued[at >= 0][first]
        queued = (starts - np.maximum(enqueued, self.start[meets])).clip(0) * (enqueued != NEVER)
        ahead = np.repeat(meets, counts) - np.arange(meets[-1] + 1)
        stop = self.stop.copy()
        stop[: len(ahead)] += np.repeat(queued // counts, counts) * (np.repeat(counts, counts) - ahead) * (ahead > 0)
        start = np.where(np.append(False, self.start[1:] == self.stop[:-1]), np.roll(stop, 1), self.start)
        finished = self.finished.copy()
        finished[len(ahead) :][: int(np.median(counts)) - 1] = False  # Nothing shows when the GPU was done with these.
        return replace(self, start=np.maximum.accumulate(start), end=stop, stop=stop, finished=finished)

    def as_enqueued(self, sides: Sides, numbers: Ints) -> Pieces:
        """The host's work for each of those. What follows a step's last exchange delays the GPU's next step."""
        return self._until_last(sides, ints(sides.table["enqueue_ns"]), numbers)

    def _until_last(self, sides: Sides, times: Ints, numbers: Ints) -> Pieces:
        launched = ints(sides.table["step"])
        rows = sides.on_gpu & (launched != NEVER)
        last = np.full(len(numbers), NEVER)
        np.maximum.at(last, np.searchsorted(numbers, launched[rows], side="right") - 1, times[rows])
        last = last[self.index]
        if (last == NEVER).all():
            return self
        stop = np.maximum.accumulate(np.where(last == NEVER, self.stop, last))
        follows = np.append(False, self.start[1:] == self.stop[:-1])
        start = np.where(follows, np.roll(stop, 1), np.minimum(self.start, stop))
        return replace(self, start=np.maximum.accumulate(start), end=stop, stop=stop)


@dataclass(frozen=True)
class StepPeriods:
    numbers: Ints  # of every step of the run, or of the first of those that are summed up together
    group: int
    summarised: bool  # events were dropped, so the steps come from the table of summaries

    @property
    def count(self) -> int:
        return -(-len(self.numbers) // self.group)

    def period_of(self, steps: Ints) -> Ints:
        return np.maximum(np.searchsorted(self.numbers, steps, side="right") - 1, 0) // self.group

    def pieces(self, events: Events, _exchanges: pl.DataFrame) -> Pieces:
        rows = events.rows("step")
        rows = rows[events.column("step", rows) != NEVER]
        numbers, steps = events.column("step", rows), np.maximum(events.column("count", rows), 1)
        start, end, finished = events.start[rows], events.end[rows], ~events.table["unfinished"].to_numpy()[rows]
        if self.summarised and len(table := events.summaries):
            cut_short = numbers[~finished]
            numbers, steps, start, length = (ints(table[name]) for name in ("step", "count", "start_ns", "dur_ns"))
            end, finished = start + length, ~np.isin(numbers, cut_short)
        index = np.maximum(np.searchsorted(self.numbers, numbers, side="right") - 1, 0)
        stop = end.copy()
        stop[:-1] = np.where(np.isin(np.diff(index), (0, 1)), np.maximum(start[1:], end[:-1]), end[:-1])
        return Pieces(index, index // self.group, start, end, stop, steps, finished)


@dataclass(frozen=True)
class RoundPeriods:
    """The first period ends with the first round, and the last follows the last round."""

    rounds: int
    group: int

    @property
    def count(self) -> int:
        return -(-self.rounds // self.group) + 1

    def pieces(self, events: Events, exchanges: pl.DataFrame) -> Pieces:
        return _between(events, beats(exchanges)[: self.rounds : self.group])


@dataclass(frozen=True)
class SlicePeriods:
    """The first period ends with the first exchange, and the last follows the last. Without slices there is one."""

    slices: int

    @property
    def count(self) -> int:
        return self.slices + 2 if self.slices else 1

    def pieces(self, events: Events, exchanges: pl.DataFrame) -> Pieces:
        ends = ints(exchanges["end_ns"].drop_nulls())
        if not self.slices or not len(ends):
            return _between(events, ends[:0])
        first, length = ends.min(), ends.max() - ends.min()
        return _between(events, first + np.arange(self.slices + 1) * length // self.slices)


Periods = StepPeriods | RoundPeriods | SlicePeriods


@dataclass(frozen=True)
class Rhythm:
    """Of one rank's exchanges."""

    exchanges: int
    rounds: int
    cycle: int  # the rounds that make one iteration


def rhythm_of(exchanges: pl.DataFrame) -> Rhythm:
    """Rounds are parts of a longer iteration if most are unlike the next, or have other messages. A few long ones
    among like rounds are stalls instead."""
    ends = beats(exchanges)
    some = ends[max(len(ends) - _ROUNDS_COMPARED, 0) // 2 :][:_ROUNDS_COMPARED]
    messages = ints(exchanges["start_ns"].filter(~exchanges["collective"]))
    length, sent = np.diff(some), np.diff(np.searchsorted(messages, some))
    if len(length) < 2 * ENOUGH_PERIODS:
        return Rhythm(len(exchanges), len(ends), 1)
    is_even = np.median(np.abs(np.diff(length))) < PLAIN_DELAY * np.median(length)
    # Lengths go by their ratios, and the tenth that fit worst may be stalls.
    return Rhythm(len(exchanges), len(ends), _cycle(sent, 1) if is_even else _cycle(np.log(length + JITTER_NS), 0.9))


def _cycle(series: Ints | Floats, share: float) -> int:
    """The least lag after which that share of it repeats about as well as after any, or 1."""
    lags = range(1, min(len(series) // ENOUGH_PERIODS, _LONGEST_CYCLE) + 1)
    changes = (np.sort(np.abs(series[lag:] - series[:-lag])) for lag in lags)
    unlike = np.array([each[: round(share * len(each))].mean() for each in changes])
    if unlike.min() >= MOST * unlike[0]:
        return 1
    return lags[np.argmax(unlike <= 1.5 * unlike.min() + unlike[0] / _LONGEST_CYCLE)]


def step_periods(run: StoredRun) -> StepPeriods | None:
    """None unless at least half of the ranks have steps."""
    stepping = [info.rank for info in run.manifest.ranks if info.steps]
    if not stepping or 2 * len(stepping) < len(run.ranks):
        return None
    summarised = bool(run.paths("gaps") and run.paths("steps"))
    if summarised:
        # Ranks merge their old rows at different times: a period begins only where no rank's row runs across.
        rows = run.scan("steps", stepping).select("step", "count").unique().collect(engine="streaming")
        firsts = ints(rows["step"])
        inside = Spans.of(2 * firsts + 1, 2 * (firsts + ints(rows["count"])) - 1)
        numbers = np.unique(firsts[~inside.holds(2 * firsts)])
    else:
        steps = run.scan("events", stepping).filter(pl.col("kind") == "step").select(pl.col("step").drop_nulls())
        numbers = np.sort(ints(steps.unique().collect(engine="streaming")["step"]))
    return StepPeriods(numbers, _group(len(numbers), len(run.ranks)), summarised) if len(numbers) else None


def other_periods(rhythms: list[Rhythm], dropped: bool, imported: bool) -> Periods:
    """For a run without steps."""
    busy = [rhythm for rhythm in rhythms if rhythm.exchanges]
    if not busy:
        return SlicePeriods(0)
    fewest, most = (pick(rhythm.rounds for rhythm in busy) for pick in (min, max))
    # A job that was killed leaves its ranks a round or two apart.
    if not dropped and fewest > ENOUGH_PERIODS and most - fewest <= min(2, fewest // 10):
        cycle = median_high(rhythm.cycle for rhythm in busy)
        return RoundPeriods(fewest, cycle * _group(fewest // cycle, len(rhythms)))
    slices = min(_SLICES, min(rhythm.exchanges for rhythm in busy) // _EXCHANGES_A_SLICE)
    # Captures begin when each rank's tool is ready, so what comes before their first exchange cannot be compared.
    return SlicePeriods(slices if slices >= ENOUGH_PERIODS else int(imported))


def beats(exchanges: pl.DataFrame) -> Ints:
    """The ends of the exchanges on a rank's busiest channel, of those in use for at least half of the time."""
    channel = ["role", "comm", "peer"]
    done = exchanges.select(*channel, "end_ns", "comm_size")
    done = done.filter(pl.col("end_ns").is_not_null(), pl.col("comm_size").ne_missing(1))
    length = pl.col("end_ns").max() - pl.col("end_ns").min()
    channels = done.group_by(channel).agg(pl.len(), length=length)
    lasting = channels.filter(2 * pl.col("length") >= (done.select(length).item() or 0))
    busiest = lasting.sort("len", *channel, descending=[True, False, False, False]).head(1)
    if busiest.is_empty():
        return np.empty(0, np.int64)
    on_it = pl.all_horizontal(pl.col(name).eq_missing(busiest[name].first()) for name in channel)
    return np.sort(ints(done.select(pl.col("end_ns").filter(on_it))["end_ns"]))


def _group(count: int, ranks: int) -> int:
    return max(-(-count // min(_MOST_PERIODS, max(_MOST_CELLS // ranks, 100))), 1)


def _between(events: Events, cuts: Ints) -> Pieces:
    """From the end of MPI_Init to the start of MPI_Finalize, or over all events, cut at `cuts`."""
    edges = cuts[:0]
    if len(events.start):
        calls = events.rows("mpi")
        calls = calls[events.doing(calls, operations.INIT, operations.FINALIZE)]
        final = events.doing(calls, operations.FINALIZE)
        first = events.end[calls[~final][0]] if not final.all() else events.start.min()
        last = max(first, events.start[calls[final][-1]] if final.any() else events.end.max())
        edges = np.concatenate([[first], np.clip(cuts, first, last), [last]])
    index = np.arange(len(edges[1:]))
    return Pieces(index, index, edges[:-1], edges[1:], edges[1:], np.ones_like(index), np.ones(len(index), bool))
