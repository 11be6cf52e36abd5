"""Builds runs, and parts of them, from tables and files written out in a test."""

from dataclasses import replace
from unittest import mock

from mpiprof.readers.recorded import recorder
from mpiprof.rundir import raw
from mpiprof.rundir.files import load
from mpiprof.rundir.manifest import Clock, Manifest, RankInfo, write_manifest
from mpiprof.rundir.paths import RankDir, RunDir
from mpiprof.rundir.processes import processes_in
from mpiprof.rundir.ranks import RecordedRank
from mpiprof.trace import format_1
from mpiprof.trace.store import open_run, write_rank


def with_meaning(trace):
    """A test gives only names and times, as format 1 did. This adds the ids and the meaning that a reader would."""
    with mock.patch.object(format_1, "with_waits", lambda trace: trace):  # Its waits are as it gives them.
        upgraded = format_1.upgraded(trace)
    if trace.exchanges["fused"].any():  # Format 1 had no batches of NCCL's. The rows keep their order.
        return replace(upgraded, exchanges=upgraded.exchanges.with_columns(trace.exchanges["fused"].fill_null(False)))
    return upgraded


def stored_run(directory, traces, **manifest):
    """A run on one host whose rank N has `traces[N]`."""
    run_dir = RunDir(directory)
    ranks = [
        write_rank(
            run_dir, RankInfo(rank=rank, host="node", exit_code=0, clock=Clock("same host", 0)), with_meaning(trace)
        )
        for rank, trace in enumerate(traces)
    ]
    write_manifest(run_dir, Manifest(size=len(ranks), hosts=["node"], ranks=ranks, **manifest))
    return open_run(directory)


def rank_in(directory, **state):
    """The rank whose files are in that directory, which need not have a supervisor's."""
    directory = RankDir(directory)
    usual = {
        "rank": 0,
        "size": 1,
        "host": "node",
        "clock_id": "here",
        "supervisor_pid": 1,
        "started": raw.Instant(0, 0),
    }
    state = load(directory.state, raw.RankState) or raw.RankState(**usual | state)
    return RecordedRank(state.rank, directory, state, processes=tuple(processes_in(directory)))


def recorded_in(directory, until_ns=0):
    """What the recorder left there."""
    return recorder.read(processes_in(RankDir(directory)), until_ns)
