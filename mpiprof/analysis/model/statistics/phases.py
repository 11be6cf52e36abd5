"""When one rank saved a checkpoint, evaluated or stood between steps, and what its steps were made of."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from mpiprof.analysis.model.events import Events
from mpiprof.analysis.model.matching import ints
from mpiprof.analysis.model.periods import Pieces
from mpiprof.analysis.model.spans import Spans
from mpiprof.trace import stacks
from mpiprof.trace.tables import INPUT, OWN_TIME


@dataclass(frozen=True)
class Phases:
    loop_ns: tuple[int, int] | None  # from its first step to its last
    checkpoint: Spans
    evaluation: Spans
    own: Spans  # mpiprof's
    between_steps: Spans
    restarts: Spans
    in_steps_ns: dict[str | None, int]  # the samples' time by phase, without the first step
    samples_in_steps: int


def phases_of(events: Events, pieces: Pieces, shown: Pieces, has_steps: bool) -> Phases:
    """`shown` are the same steps on the GPU, if that was timed throughout."""
    samples, ranges = events.samples, events.rows("nvtx")
    start = ints(samples["start_ns"])
    end = start + ints(samples["dur_ns"])

    def sampled(phase: str) -> Spans:
        chosen = samples["phase"].eq_missing(phase).to_numpy()
        return Spans.of(start[chosen], end[chosen])

    def named(phase: str) -> Spans:
        """A range has exact bounds, so the samples count only where there is none."""
        return events.spans(ranges[events.named(ranges, stacks.RANGE_NAMES[phase])]) or sampled(phase)

    between = Spans.of(pieces.end, pieces.stop)
    # The probe ends a step when a model is run and not trained, or another loader is read.
    fetches = events.start[events.rows(INPUT)]
    runs_model = np.searchsorted(fetches, between.ends) - np.searchsorted(fetches, between.starts) > 2
    own, is_pass = events.spans(events.rows(OWN_TIME)), samples["phase"].eq_missing(stacks.FORWARD).to_numpy()
    # A step begins a moment into its first pass, and later still if the tracer is switched there.
    passes = start[is_pass & (2 * (between - own).within(start, end) > end - start)]
    runs_model |= np.searchsorted(passes, between.ends) > np.searchsorted(passes, between.starts)
    checkpoint = named(stacks.CHECKPOINT)
    evaluation = (named(stacks.EVALUATION) | Spans(between.starts[runs_model], between.ends[runs_model])) - checkpoint

    # A step that hung, or in which the job failed, is no training.
    starts, ends = pieces.start[pieces.finished], pieces.end[pieces.finished]
    steps = Spans.of(starts[1:], ends[1:]) - checkpoint - evaluation
    inside = samples.filter(steps.holds(start), pl.col("phase").ne_missing(stacks.OWN))
    loop = slice(None) if has_steps or len(starts) < 3 else slice(1, -1)
    lasts = np.maximum(ends, shown.end[pieces.finished])
    return Phases(
        loop_ns=(int(starts[loop][0]), int(lasts[loop][-1])) if len(starts) else None,
        checkpoint=checkpoint,
        evaluation=evaluation,
        own=own,
        between_steps=between,
        restarts=_restarts(events.summaries),
        in_steps_ns=dict(inside.group_by("phase").agg(pl.col("dur_ns").sum()).iter_rows()) if len(inside) else {},
        samples_in_steps=len(inside),
    )


def _restarts(steps: pl.DataFrame) -> Spans:
    if steps.is_empty():
        return Spans.none()
    start, (changes,) = ints(steps["start_ns"]), np.nonzero(np.diff(ints(steps["attempt"])))
    return Spans.of((start + ints(steps["dur_ns"]))[changes], start[changes + 1])
