"""The report on traces from real GPUs, against sums taken straight from their files by other means."""

import json
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import pairwise

import pytest

from mpiprof.analysis.analyse import analyse
from mpiprof.trace.store import open_run
from tests.analysis.simulated import found
from tests.rigs.commands import mpiprof
from tests.rigs.environments import public_traces


def merged(folder, directory):
    mpiprof("merge", folder, "-o", directory / "run")
    return analyse(open_run(directory / "run"))


def about(nanoseconds):
    """Merging fits each rank's clock drift, which stretches its times by some parts in ten thousand."""
    return pytest.approx(nanoseconds, rel=1e-3, abs=3000)


def time_where(condition, **groups):
    """Sweeps over the edges of each group's intervals; `condition` is given the names of the groups in progress."""
    edges = sorted(
        (time, change, name)
        for name, intervals in groups.items()
        for start, end in intervals
        for time, change in ((start, 1), (end, -1))
    )
    running, total = Counter(), 0
    for (time, change, name), (next_time, _, _) in pairwise(edges):
        running[name] += change
        total += (next_time - time) * bool(condition(set(+running)))
    return total


def check_against(report, kernels):
    """`kernels` has each rank's (name, start, end), in order. All ranks make the same NCCL calls."""
    nccl = [[(start, end) for name, start, end in rank if "nccl" in name] for rank in kernels]
    shortest = [min(end - start for start, end in sides) for sides in zip(*nccl, strict=True)]
    assert report.matching.matched == sum(map(len, nccl))
    for rank, own, communication in zip(report.ranks, kernels, nccl, strict=True):
        groups = {
            "compute": [(start, end) for name, start, end in own if "nccl" not in name],
            "nccl": communication,
            "early": [(start, end - least) for (start, end), least in zip(communication, shortest, strict=True)],
        }
        gpu, parts = rank.gpu_figures, rank.breakdown
        assert gpu.kernels == len(own)
        assert gpu.compute_ns == about(time_where(lambda on: "compute" in on, **groups))
        assert gpu.communication_ns == about(time_where(lambda on: "nccl" in on, **groups))
        assert gpu.overlap_ns == about(time_where(lambda on: {"nccl", "compute"} <= on, **groups))
        waiting = time_where(lambda on: on == {"nccl", "early"}, **groups)
        assert parts.waiting_ns == about(waiting)
        transfer = time_where(lambda on: on == {"nccl"}, **groups)
        assert parts.communication_ns == about(transfer)
    totals = Counter()
    for name, start, end in (kernel for rank in kernels for kernel in rank):
        totals[name] += end - start
    assert [kernel.total_ns for kernel in report.top_kernels[:3]] == about([time for _, time in totals.most_common(3)])


def test_dlrm_on_eight_gpus(tmp_path):
    folder = public_traces() / "kineto" / "dlrm-8rank"
    kernels = []
    for path in sorted(folder.iterdir()):
        events = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "kernel"]
        events.sort(key=lambda event: event["ts"])
        kernels.append([(event["name"], event["ts"] * 1000, (event["ts"] + event["dur"]) * 1000) for event in events])
    report = merged(folder, tmp_path)
    check_against(report, kernels)
    # Rank 7 has the least time in NCCL, but one step is too little to call it a straggler.
    in_nccl = [sum(end - start for name, start, end in rank if "nccl" in name) for rank in kernels]
    assert found(report) == []
    assert f"waited longest for rank {in_nccl.index(min(in_nccl))}:" in report.verdict


@pytest.mark.parametrize("pair", ["qcu-mpi2-small", "qcu-mpi2-streams"])
def test_nvprof_pairs(tmp_path, pair):
    folder = public_traces() / "nvprof" / pair
    query = (
        "select value, start, end from CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL "
        "join StringTable on StringTable._id_ = name where start > 0 order by start"
    )
    kernels = []
    for path in sorted(folder.iterdir()):
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
            kernels.append(database.execute(query).fetchall())
    report = merged(folder, tmp_path)
    check_against(report, kernels)
    assert found(report) == []
