"""Finds the range, op or kernel in which a late rank spent the time that its peers did not."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from mpiprof.analysis.model.events import Events
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import Mask, Spans
from mpiprof.analysis.thresholds import MOST
from mpiprof.trace import operations
from mpiprof.trace.tables import GARBAGE_COLLECTION, GPU_KINDS, INPUT

_TRACED_KINDS = ("op", *GPU_KINDS)  # these exist only in the tracer's window
_WHOLE_STEP = 0.9  # a range this long on the peers too says nothing of where the time went
_COMMUNICATION = (*operations.EXCHANGING, operations.WAIT, operations.COMMUNICATION)


@dataclass(frozen=True)
class Place:
    kind: str  # "own" for mpiprof's ranges
    name: str
    here_ns: float  # in a period, on average
    elsewhere_ns: float
    is_input: bool = False


def places_of(job: Job, row: int, peers: list[int], periods: Mask, excess_ns: float, on_gpu: bool) -> list[Place]:
    """Those that hold most of `excess_ns`, the delay in an average period. The user's innermost range comes first."""
    # The host's ranges grow too while it waits for a slow GPU.
    here = _time_by_name(job, row, periods).filter(pl.col("kind").is_in(GPU_KINDS) == on_gpu)
    there = pl.concat(_time_by_name(job, peer, periods) for peer in peers).group_by("kind", "name")
    # A peer that lacks a name spent no time in it.
    middling = pl.col("time").append(pl.zeros(len(peers), pl.Float64)).head(len(peers)).median()
    both = here.join(
        there.agg(elsewhere=middling, cover_elsewhere=pl.col("cover").min()), on=["kind", "name"], how="left"
    ).fill_null(0)
    both = both.with_columns(excess=pl.col("time") - pl.col("elsewhere"))
    holding = both.filter(pl.col("excess") >= MOST * excess_ns, pl.col("cover_elsewhere") < _WHOLE_STEP)
    preference = pl.col("kind").replace_strict({"nvtx": 0, "own": 2}, default=1)
    ordered = holding.sort(preference, "time", "name").select("kind", "name", "time", "elsewhere", "is_input")
    return [Place(*place) for place in ordered.head(50).iter_rows()]


def _time_by_name(job: Job, row: int, periods: Mask) -> pl.DataFrame:
    """The mean `time` in one of `periods` while not blocked, and the share of them that it `cover`s in all."""
    events, times = Events(job.run, int(job.times.ranks[row])), job.times
    own = events.rows(INPUT, GARBAGE_COLLECTION)
    rows = np.concatenate([own, events.rows("nvtx", *_TRACED_KINDS)])
    starts, stops = times.work_start[row, periods], times.work_stop[row, periods]
    start, end = events.start[rows], events.end[rows]
    kind = events.texts("kind", rows).scatter(np.arange(len(own)), "own")
    traced, on_gpu = kind.is_in(_TRACED_KINDS).to_numpy(), kind.is_in(GPU_KINDS).to_numpy()

    chosen, gpu_periods = Spans.of(starts, stops), (times.gpu_start[row, periods], times.gpu_stop[row, periods])
    blocked = job.pauses(row).host_blocked if len(rows) else chosen
    outside = (chosen | blocked).within(start, end) - blocked.within(start, end)
    time = np.where(on_gpu, Spans.of(*gpu_periods).within(start, end), outside)
    # Collectives are recorded all through the run, so they do not show where the window is either.
    communication = traced & events.doing(rows, *_COMMUNICATION)
    traced = traced & ~communication
    time[communication] = 0
    seen = Spans.of(start[traced], end[traced]).within(starts, stops) > 0
    steps_ns = times.total[row, periods]
    table = pl.DataFrame(
        {
            "kind": kind,
            "name": events.texts("name", rows),
            "is_input": events.doing(rows, operations.INPUT),
            "time": time / np.where(traced, max(seen.sum(), 1), len(starts)),
            "cover": chosen.within(start, end) / np.maximum(np.where(traced, steps_ns[seen].sum(), steps_ns.sum()), 1),
        }
    )
    return (
        table.filter(pl.col("time") > 0)
        .group_by("kind", "name")
        .agg(pl.col("time", "cover").sum(), pl.col("is_input").any())
    )
