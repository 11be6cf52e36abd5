"""A run's tables on disk: Parquet, a file for each table and rank."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import polars as pl

from mpiprof.trace.files import replacing
from mpiprof.trace.manifest import Manifest, RankInfo, read_manifest
from mpiprof.trace.steps import count_steps, with_steps
from mpiprof.trace.tables import TABLES, Trace

TIMELINE = "timeline.pftrace"
REPORT = "report.html"
TENSORBOARD = "tensorboard"


def table_path(run_dir: Path, table: str, rank: int) -> Path:
    return run_dir / table / f"{rank}.parquet"


def write_rank(run_dir: Path, info: RankInfo, trace: Trace) -> RankInfo:
    """Stores a rank's trace, which is on the run's clock. Returns `info` with the trace's counts and warnings."""
    trace = with_steps(trace)
    for table in TABLES:
        path = table_path(run_dir, table, info.rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            frame: pl.DataFrame = getattr(trace, table)
            frame.with_columns(rank=pl.lit(info.rank, pl.Int32)).write_parquet(partial, compression_level=1)
    losses = {name: count for name, count in trace.losses.items() if count}
    return msgspec.structs.replace(
        info,
        steps=count_steps(trace.events),
        dropped_events=sum(count for name, count in losses.items() if name.startswith("dropped_")),
        losses=losses,
        warnings=list(dict.fromkeys([*info.warnings, *trace.warnings])),
    )


@dataclass(frozen=True)
class StoredRun:
    """A gathered run. Events and exchanges come in rank order, then in order of `start_ns`."""

    directory: Path  # for a bundle, a temporary one
    manifest: Manifest
    bundle: Path | None = None
    damage: tuple[str, ...] = ()  # what `open_run` had to leave out; also among the manifest's warnings
    unreadable: frozenset[tuple[str, int]] = frozenset()  # the same by table and rank

    @property
    def path(self) -> Path:
        """What the user knows the run as."""
        return self.bundle or self.directory

    @property
    def ranks(self) -> list[int]:
        return [info.rank for info in self.manifest.ranks]

    def paths(self, table: str, ranks: Iterable[int] | None = None) -> list[Path]:
        wanted = self.ranks if ranks is None else ranks
        return [table_path(self.directory, table, rank) for rank in wanted if (table, rank) not in self.unreadable]

    def scan(self, table: str, ranks: Iterable[int] | None = None) -> pl.LazyFrame:
        paths = self.paths(table, ranks)
        if not paths:
            return pl.LazyFrame(schema=TABLES[table])
        return pl.scan_parquet(paths, glob=False, hive_partitioning=False)


def open_run(path: str | os.PathLike[str]) -> StoredRun:
    directory = Path(path)
    return StoredRun(directory, read_manifest(directory))
