"""Writes what people open, from a run's tables."""

from __future__ import annotations

import msgspec

from mpiprof.analysis.analyse import analyse
from mpiprof.gather.positions import note_final_hang
from mpiprof.gather.tensorboard import link_profiles
from mpiprof.trace.store import REPORT, TIMELINE, StoredRun
from mpiprof.writers.html import write_report
from mpiprof.writers.perfetto import write_timeline
from mpiprof.writers.summary import summary


def write_outputs(run: StoredRun) -> str:
    """Returns the summary."""
    link_profiles(run.directory, run.manifest.ranks)
    note_final_hang(run.directory)
    report = analyse(run)
    suspects = [run.manifest.first_failed_rank, *(finding.rank for finding in report.findings)]
    warnings = write_timeline(run, run.directory / TIMELINE, [rank for rank in suspects if rank is not None])
    report = msgspec.structs.replace(report, warnings=[*report.warnings, *warnings])
    write_report(run, report, run.directory / REPORT)
    return summary(report, run.directory)
