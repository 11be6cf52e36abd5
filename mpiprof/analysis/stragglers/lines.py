"""Finds the line of the user's code that has the time which some steps have, and others lack."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import polars as pl

from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.matching import ints
from mpiprof.analysis.model.spans import Ints, Mask, Spans
from mpiprof.analysis.thresholds import LINE_SIGMAS, MOST
from mpiprof.probe.protocol import LOOP, THREAD, WORKER
from mpiprof.text import formats
from mpiprof.trace import stacks
from mpiprof.trace.stacks import Frame

_FUNCTION = ["role", "function", "file"]
_TIME, _EXCESS, _VARIANCE = pl.col("time"), pl.col("excess"), pl.col("variance")
_MOST_FRAMES, _NEIGHBOURS = 60, 101


@dataclass(frozen=True)
class Stretch:
    """Some of one rank's time. Its samples are divided by `count`, so that unlike stretches compare."""

    row: int
    spans: Spans
    count: float


@dataclass(frozen=True)
class Line:
    frame: Frame
    stack: list[Frame]  # innermost first
    role: str
    here_ns: float
    elsewhere_ns: float
    is_blocked: bool
    is_input: bool  # it is called to make a batch

    @property
    def where(self) -> str:
        below = f", in {self.stack[0].function}" * (self.stack[0] != self.frame)
        return str(self.frame) + {LOOP: below, WORKER: ", in a DataLoader worker"}.get(self.role, ", in another thread")

    def sentence(self, unit: str, others: str | None = "elsewhere") -> str:
        here, there = (formats.duration(time, brief=True) for time in (self.here_ns, self.elsewhere_ns))
        comparison = f" there, {there if self.elsewhere_ns else 'none'} {others}" if others else ""
        return f"{self.where}: {here}{unit}{comparison}"

    @property
    def evidence(self) -> dict[str, Any]:
        stack = [f"{frame.function} ({frame.file}{f':{frame.line}' if frame.line else ''})" for frame in self.stack]
        times = {"frame_ns": round(self.here_ns), "frame_elsewhere_ns": round(self.elsewhere_ns)}
        return {"frame": self.frame._asdict(), "stack": stack[:_MOST_FRAMES], **times}


class Samples:
    """Those of a stretch, less those of its baselines. Time in which a host waits for its peers is left out."""

    def __init__(
        self, job: Job, slow: Stretch, baselines: list[Stretch], with_waits: bool = False, phase: str | None = None
    ) -> None:
        """With `phase`, the loop's thread counts only while it is in that one, or in none that is known."""
        sampled = [each for each in baselines if job.run.paths("samples", [int(job.times.ranks[each.row])])]
        self._here = _samples(job, slow, with_waits)
        if phase:
            self._here = self._here.filter((pl.col("role") != LOOP) | pl.col("phase").fill_null(phase).eq(phase))
        if baselines and not sampled:
            self._here = self._here.clear()
        there = [_samples(job, each, with_waits, len(sampled)).with_columns(-_TIME) for each in sampled]
        self._both = pl.concat([self._here, *there])

    def excess_ns(self, running: bool) -> float | None:
        """Of the loop's thread in that state. None if the samples are too few to tell it from none."""
        sums = self._both.filter(role=LOOP, running=running).select(_TIME.sum(), _VARIANCE.sum())
        excess, variance = sums.row(0)
        return float(excess) if excess > LINE_SIGMAS * variance**0.5 else None

    def line(self, delay_ns: float) -> Line | None:
        """Only if it has most of the delay. A loop that waits in a library waits for some other thread."""
        in_loop, helping = (self._best(pl.col("role").eq(LOOP) == is_loop, delay_ns) for is_loop in (True, False))
        if in_loop is None:
            # Unless it keeps the GIL from the loop, a thread that the loop does not wait for delays nothing.
            waits = self._both.filter(role=LOOP, running=False)["time"].sum() >= MOST * delay_ns
            return helping if helping and waits else None
        return helping if helping and in_loop.is_blocked and in_loop.stack[0] != in_loop.frame else in_loop

    def line_of(self, starts: Ints, ends: Ints) -> Line | None:
        """The line that most of the samples in these calls are on."""
        times = ints(self._here["start_ns"])
        inside = self._here.filter(Spans.of(starts, ends).holds(times), role=LOOP).drop_nulls("function")
        lines = inside.group_by(*_FUNCTION, "line").agg(pl.len(), here=_TIME.sum(), excess=_TIME.sum())
        # A sample may be read just after the call has returned, so a few prove nothing.
        lead = 2 * pl.col("len").cast(pl.Int64) - len(inside)
        found = lines.filter(lead > LINE_SIGMAS * len(inside) ** 0.5)
        return self._described(found.row(0, named=True)) if len(found) else None

    def _best(self, of_role: pl.Expr, delay_ns: float) -> Line | None:
        named = self._both.filter(of_role).drop_nulls("function")
        lines = named.group_by(*_FUNCTION, "line").agg(
            _VARIANCE.sum(), excess=_TIME.sum(), here=_TIME.clip(0).sum(), starving=_TIME.filter("starves").sum()
        )
        # A function's time may be spread over its lines. The script as a whole is no place.
        scope = pl.when(pl.col("function") == "<module>").then("line")
        of_function = lines.with_columns(
            pl.col("excess", "variance", "here", "starving").sum().over(*_FUNCTION, scope), own=_EXCESS
        )
        is_sure = _EXCESS.ge(MOST * delay_ns) & _EXCESS.ge(LINE_SIGMAS * _VARIANCE.sqrt()) & _EXCESS.gt(0)
        # A host that waits for its own GPU loses only its lead. The line that leaves the GPU without work comes first.
        starves = pl.col("starving") >= MOST * delay_ns
        for candidates in (lines.with_columns(own=_EXCESS), of_function):
            found = candidates.filter(is_sure).sort(starves, _EXCESS / _VARIANCE.sqrt(), "own", "line", descending=True)
            if len(found):
                return self._described(found.row(0, named=True))
        return None

    def _described(self, found: dict[str, Any]) -> Line:
        own = self._both.filter(pl.col(name).eq_missing(found[name]) for name in (*_FUNCTION, "line"))
        stack = own.group_by("stack").agg(_TIME.sum()).sort("time", "stack")["stack"][-1]
        return Line(
            frame=Frame(found["function"], found["file"], found["line"]),
            stack=stacks.frames_of(stack)[::-1],
            role=found["role"],
            here_ns=found["here"],
            elsewhere_ns=max(found["here"] - found["excess"], 0),
            is_blocked=2 * own.filter(running=False)["time"].sum() > own["time"].sum(),
            is_input=2 * own.filter(phase=stacks.INPUT)["time"].sum() > own["time"].sum(),
        )


def time_by_function(job: Job, stretch: Stretch) -> pl.DataFrame:
    """For the innermost of the user's functions: `time`, and its `variance`."""
    samples = _samples(job, stretch, with_waits=False).drop_nulls("function").filter(pl.col("role") != THREAD)
    return samples.group_by("function", "file").agg(_TIME.sum(), _VARIANCE.sum())


def ever_ran(job: Job, rows: list[int], frame: Frame) -> bool:
    """Whether any sample of these ranks is on that line."""
    samples = job.run.scan("samples", job.times.ranks[rows].tolist())
    return not samples.filter(**frame._asdict()).head(1).collect().is_empty()


def steps_of(job: Job, row: int, periods: Mask) -> Stretch:
    """Times are then for a step, or for the whole run if it has none."""
    count = job.times.steps[row, periods].sum() if job.has_steps else 1
    spans = Spans.of(job.times.work_start[row, periods], job.times.work_stop[row, periods])
    return Stretch(row, spans, max(float(count), 1))


def _samples(job: Job, stretch: Stretch, with_waits: bool, among: int = 1) -> pl.DataFrame:
    table = job.run.scan("samples", [int(job.times.ranks[stretch.row])]).collect()
    # A sample that stands for many ticks is no less sure than so many samples. Ticks lengthen in a long run.
    table = table.with_columns(tick=pl.col("dur_ns").rolling_median(_NEIGHBOURS, min_samples=1, center=True))
    start = ints(table["start_ns"])
    inside, table = stretch.spans.holds(start), table.with_columns(starves=False)
    if len(table) and not with_waits:
        pauses = job.pauses(stretch.row)
        inside &= ~pauses.host_blocked.holds(start) | (table["role"] != LOOP).to_numpy()
        table = table.with_columns(starves=pauses.unlaunched.holds(start))
    table, scale = table.filter(inside, pl.col("phase").ne_missing(stacks.OWN)), stretch.count * among
    return table.select(
        *_FUNCTION,
        "line",
        "running",
        "stack",
        "phase",
        "start_ns",
        "starves",
        time=pl.col("dur_ns") / scale,
        variance=pl.col("dur_ns") * pl.col("tick") / scale**2,
    )
