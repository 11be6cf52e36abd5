"""Events a second from a run's tables to its timeline, beside `viztracer --combine` on the same events.

Usage: python benchmarks/timeline_speed.py [--ranks 4] [--events 250000] [--repeats 3]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from mpiprof.trace.manifest import Manifest, RankInfo, write_manifest
from mpiprof.trace.store import StoredRun, open_run, write_rank
from mpiprof.trace.tables import Trace
from mpiprof.writers.chrome import write_chrome
from mpiprof.writers.excerpt import choose
from mpiprof.writers.perfetto import write_perfetto

PARTS = Path(os.environ.get("MPIPROF_TEST_HOME", Path.home() / ".cache" / "mpiprof-tests"))


def training_rank(count: int) -> Trace:
    """Steps of a thousand events, in fives: two nested ranges, an allreduce, a launch and its kernel."""
    index = np.arange(count)
    role = pl.Series(index % 5)
    is_call = pl.col("kind") == "mpi"
    events = pl.DataFrame(
        {
            "kind": pl.Series(["nvtx", "nvtx", "mpi", "cuda_api", "kernel"]).gather(role),
            "name": pl.Series([f"operation {number}" for number in range(200)]).gather(index % 200),
            "start_ns": index * 10_000,
            "dur_ns": pl.Series([45_000, 9000, 5000, 4000, 20_000]).gather(role),
            "track": pl.Series(["NVTX", "NVTX", "MPI", "CUDA calls", "GPU 0 stream 7"]).gather(role),
        }
    ).with_columns(
        bytes=pl.when(is_call).then(4096),
        comm=pl.when(is_call).then(pl.lit("world")),
        correlation=pl.when(role >= 3).then(pl.Series(index // 5)),
    )
    number = pl.int_range(1, count // 1000 + 1, eager=True)
    steps = {"kind": "step", "name": "step " + number.cast(pl.String), "step": number, "track": "steps"}
    return Trace.joined(
        [Trace(events), Trace(pl.DataFrame(steps | {"start_ns": (number - 1) * 10**7, "dur_ns": 10**7}))]
    )


def make_run(directory: Path, ranks: int, events: int) -> StoredRun:
    trace = training_rank(events)
    infos = [write_rank(directory, RankInfo(rank=rank), trace) for rank in range(ranks)]
    write_manifest(directory, Manifest(size=ranks, ranks=infos))
    return open_run(directory)


def combine(files: list[Path], output: Path) -> None:
    command = [sys.executable, "-m", "viztracer", "--quiet", "--combine", *files, "-o", output]
    subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(PARTS / "perfetto")}, check=True, stdout=subprocess.DEVNULL
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--events", type=int, default=250_000, help="for each rank")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        run = make_run(directory, arguments.ranks, arguments.events)
        count = run.scan("events").select(pl.len()).collect().item()
        files = [directory / f"{rank}.json" for rank in run.ranks]
        for rank, path in enumerate(files):
            write_chrome(choose(run, [rank]), path)
        contenders = {
            "mpiprof": lambda: write_perfetto(choose(open_run(directory)), directory / "timeline"),
            "viztracer --combine": lambda: combine(files, directory / "combined.json"),
        }
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(arguments.repeats):
            for name, work in contenders.items():
                began = time.perf_counter()
                work()
                rates[name].append(count / (time.perf_counter() - began) / 1e6)
        print(f"{count:,} events; the timeline takes {(directory / 'timeline').stat().st_size / count:.0f} bytes each")
    for name, each in rates.items():
        print(f"{name:20} {statistics.median(each):.2f} M events/s ({min(each):.2f} to {max(each):.2f})")
    ours, theirs = map(statistics.median, rates.values())
    print(f"ratio {ours / theirs:.1f}")


if __name__ == "__main__":
    main()
