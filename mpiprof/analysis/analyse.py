"""A stored run in, its report out."""

from __future__ import annotations

import msgspec
import polars as pl

from mpiprof.analysis.report import RankReport, Report, StepTime
from mpiprof.trace.store import StoredRun


def analyse(run: StoredRun) -> Report:
    ranks = []
    for info in run.manifest.ranks:
        events = run.scan("events", [info.rank]).select("kind", "name", "dur_ns").collect()
        mpi = events.filter(pl.col("kind") == "mpi", ~pl.col("name").str.contains("^MPI_(Init|Finalize)"))
        steps = sorted(events.filter(pl.col("kind") == "step")["dur_ns"])
        known = {name: value for name, value in msgspec.structs.asdict(info).items() if hasattr(RankReport, name)}
        step_time = None
        if steps:
            step_time = StepTime(
                count=len(steps),
                mean_ns=sum(steps) // len(steps),
                median_ns=steps[len(steps) // 2],
                p95_ns=steps[len(steps) * 95 // 100],
                min_ns=steps[0],
                max_ns=steps[-1],
            )
        mpi_ns = int(mpi["dur_ns"].sum())
        ranks.append(RankReport(**known, events=len(events), mpi_calls=len(mpi), mpi_ns=mpi_ns, step_time=step_time))
    manifest = run.manifest
    return Report(
        ranks=ranks,
        size=manifest.size,
        exit_code=manifest.exit_code,
        first_failed_rank=manifest.first_failed_rank,
        missing_ranks=manifest.missing_ranks,
        warnings=manifest.warnings,
    )
