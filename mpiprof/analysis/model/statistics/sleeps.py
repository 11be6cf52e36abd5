"""The lines at which a rank's loop sleeps or waits, apart from the communication that was recorded."""

from __future__ import annotations

from dataclasses import dataclass

import polars as pl

from mpiprof.analysis.model.activity import Activity
from mpiprof.analysis.model.matching import ints
from mpiprof.analysis.model.spans import Spans
from mpiprof.trace import stacks
from mpiprof.trace.stacks import Frame

_MOST_LINES = 16


@dataclass(frozen=True)
class Sleeps:
    shares: dict[Frame, float]  # of the loop
    samples: int  # in the loop


def sleeps_of(
    samples: pl.DataFrame, loop_ns: tuple[int, int] | None, activity: Activity, on_gpu: bool
) -> Sleeps | None:
    """A host that is ahead of its GPU may sleep anywhere."""
    if loop_ns is None or samples.is_empty():
        return None
    samples = samples.filter(pl.col("start_ns").is_between(*loop_ns), pl.col("phase").ne_missing(stacks.OWN))
    start = ints(samples["start_ns"])
    spans = (activity.unlaunched if on_gpu else Spans.of(start, start + 1)) - activity.host_blocked
    asleep = samples.filter(spans.holds(start), running=False).drop_nulls("function")
    lines = asleep.group_by(Frame._fields).agg(pl.col("dur_ns").sum()).top_k(_MOST_LINES, by="dur_ns")
    whole_ns = int(samples["dur_ns"].sum())
    shares = {Frame(*line): time / whole_ns for *line, time in lines.iter_rows()}
    return Sleeps(shares, len(samples)) if whole_ns else None
