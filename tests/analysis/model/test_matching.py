import polars as pl
import pytest

from mpiprof.analysis.analyse import analyse
from mpiprof.analysis.model import matching
from mpiprof.clocks.mapping import ClockMap
from mpiprof.rundir.manifest import Clock
from mpiprof.trace.tables import Trace
from tests.analysis.simulated import MS, Simulated, found, training
from tests.rigs.runs import stored_run


def split(report):
    """Each rank's waiting and transfer, in milliseconds."""
    return [(rank.breakdown.waiting_ns / MS, rank.breakdown.communication_ns / MS) for rank in report.ranks]


def call(job, rank, name, start_ms, end_ms, **columns):
    job.event(rank, "mpi", name, round(start_ms * MS), round(end_ms * MS), **columns)


def side(job, rank, role, name, start_ms, end_ms, waited_from_ms=None, **columns):
    """An exchange and its call, or its two calls if it does not block."""
    wait_start = start_ms if waited_from_ms is None else waited_from_ms
    call(job, rank, name, start_ms, end_ms if waited_from_ms is None else start_ms)
    if waited_from_ms is not None:
        call(job, rank, "MPI_Waitall", wait_start, end_ms)
    columns = {
        "comm": "world",
        "seq": 0,
        "comm_size": len(job.ranks),
        "wait_start_ns": round(wait_start * MS),
    } | columns
    job.exchange(rank, role, name, round(start_ms * MS), round(end_ms * MS), **columns)


@pytest.mark.parametrize("offsets_ms", [(0, 0, 0, 0), (0, 250, -7000, 3), (10**9, 0, 101, -104)])
@pytest.mark.parametrize("clock", [Clock(), Clock("wall", 10**12)])
def test_the_shortest_nccl_kernel_is_the_late_ranks_whatever_the_clocks_say(tmp_path, offsets_ms, clock):
    job = Simulated(4)
    for late_ms in (0, 100):
        job.work(2, late_ms)
        job.collective(2.5, name="ncclKernel_AllReduce_RING_LL_Sum_float", kind="kernel")
    traces = [ClockMap(offset * MS).trace(trace) for trace, offset in zip(job.traces(), offsets_ms, strict=True)]
    report = job.report(tmp_path, lambda rank: {"clock": clock}, traces, imported=True)
    assert [(finding.rank, finding.evidence["delay_ns"]) for finding in found(report)] == [(2, 100 * MS)]
    assert split(report) == [(100, 5), (100, 5), (0, 5), (100, 5)]


def test_mpi_collectives_are_split_by_their_lengths_where_clocks_are_not_bounded(tmp_path):
    job = training(3, 11, lambda job, step: job.work(1, 4))
    traces = [ClockMap(rank * 500 * MS).trace(trace) for rank, trace in enumerate(job.traces())]
    report = job.report(tmp_path, lambda rank: {"clock": Clock()}, traces)
    assert split(report) == [(40, 10), (0, 10), (40, 10)]
    assert [finding.rank for finding in found(report)] == [1]


def test_a_broadcast_waits_for_its_root_and_not_for_a_late_receiver(tmp_path):
    job = Simulated(3)
    for rank, (start, end) in enumerate([(10, 11), (0, 12), (50, 51)]):
        side(job, rank, "collective", "MPI_Bcast", start, end, root=0)
    assert split(job.report(tmp_path)) == [(0, 1), (10, 2), (0, 1)]


def test_a_non_blocking_collective_costs_only_the_time_in_its_wait(tmp_path):
    job = Simulated(2)
    side(job, 0, "collective", "MPI_Iallreduce", 0, 32, waited_from_ms=20)
    side(job, 1, "collective", "MPI_Iallreduce", 30, 32, waited_from_ms=30)
    assert split(job.report(tmp_path)) == [(10, 2), (0, 2)]


def test_a_large_send_waits_for_a_late_receiver_and_a_small_one_does_not(tmp_path):
    job = Simulated(2)
    side(job, 0, "send", "MPI_Send", 0, 1, peer=1, tag=1)
    side(job, 0, "send", "MPI_Send", 1, 45, peer=1, tag=2)
    side(job, 1, "recv", "MPI_Recv", 40, 45, peer=0, tag=2)
    side(job, 1, "recv", "MPI_Recv", 45, 46, peer=0, tag=1)
    assert split(job.report(tmp_path)) == [(39, 6), (0, 6)]


def test_one_wait_for_many_messages_counts_once_against_the_last_sender(tmp_path):
    job = Simulated(3)
    for sender, sent in ((1, 10), (2, 30)):
        job.work(sender, sent, "compute")
        side(job, sender, "send", "MPI_Send", sent, sent, peer=0, tag=0)
        side(job, 0, "recv", "MPI_Irecv", 0, 31, waited_from_ms=0, peer=sender, tag=0)
    report = job.report(tmp_path)
    assert split(report)[0] == (30, 1)
    assert [rank.caused_wait_ns for rank in report.ranks] == [0, 0, 15 * MS]


@pytest.mark.parametrize(
    ("name", "polls", "waited"),
    [
        ("MPI_Mprobe", {}, 30),
        ("MPI_Iprobe", {"count": 20_000, "busy_ns": 5 * MS}, 30),
        ("MPI_Test", {"count": 4, "busy_ns": MS}, 0),
    ],
)
def test_waiting_in_a_probe_or_a_polling_loop_is_waiting_but_work_between_polls_is_not(tmp_path, name, polls, waited):
    job = Simulated(2)
    call(job, 0, name, 0, 30, **polls)
    side(job, 0, "recv", "MPI_Recv", 30, 32, peer=1, tag=0)
    side(job, 1, "send", "MPI_Send", 30, 31, peer=0, tag=0)
    assert split(job.report(tmp_path))[0] == (waited, 2 if waited else 3)


def polled(job):
    """A non-blocking allreduce, and a test every 4 ms until it is over."""
    seq, over = job.steps, max(job.now) + MS
    for rank in job.ranks:
        start = job.now[rank]
        polls = -(-(over - start) // (4 * MS))
        job.now[rank] = end = start + polls * 4 * MS
        job.event(rank, "mpi", "MPI_Test", start, end - 4 * MS, count=polls, busy_ns=polls * 1000)
        job.event(rank, "mpi", "MPI_Test", end - 1000, end)
        keys = {"comm": "world", "comm_size": len(job.ranks), "seq": seq, "wait_start_ns": end - 1000}
        job.exchange(rank, "collective", "MPI_Iallreduce", start, end, **keys)


@pytest.mark.parametrize(("late_ms", "state"), [(0, "clear"), (20, "unknown")])
def test_ranks_that_sleep_between_polls_for_a_late_rank_get_no_all_clear(tmp_path, late_ms, state):
    report = training(3, 30, lambda job, step: job.work(1, late_ms), meet=polled).report(tmp_path)
    assert (report.verdict_state, "polled for a late rank" in report.verdict) == (state, bool(late_ms))


def by_windows(job):
    """Post, start, complete and wait; and an allreduce in every fifth step."""
    end = max(job.now) + MS // 10
    for rank in job.ranks:
        job.event(rank, "mpi", "MPI_Win_wait", job.now[rank], end)
        job.now[rank] = end
    if job.steps % 5 == 0:
        job.collective(0.1)


def with_neighbours(job):
    starts, size = list(job.now), len(job.ranks)
    for rank in job.ranks:
        job.now[rank] = end = max(starts[(rank + step) % size] for step in (-1, 0, 1)) + MS // 10
        side(job, rank, "collective", "MPI_Neighbor_allgather", starts[rank] / MS, end / MS, seq=job.steps)


@pytest.mark.parametrize("meet", [by_windows, with_neighbours])
def test_a_straggler_is_priced_where_it_is_not_known_who_waits_for_whom(tmp_path, meet):
    [finding] = found(training(6, 60, lambda job, step: job.work(1, 10), meet=meet).report(tmp_path))
    assert (finding.rank, finding.cost_fraction) == (1, pytest.approx(0.5, abs=0.03))
    assert training(6, 60, meet=meet).report(tmp_path / "healthy").verdict_state == "clear"


def test_work_between_a_probe_that_found_nothing_and_a_receive_is_not_waiting(tmp_path):
    job = Simulated(2)
    call(job, 0, "MPI_Iprobe", 0, 0)
    side(job, 0, "recv", "MPI_Recv", 20, 32, peer=1, tag=0)
    side(job, 1, "send", "MPI_Send", 30, 31, peer=0, tag=0)
    assert split(job.report(tmp_path))[0] == (10, 2)


def test_a_listening_threads_blocked_receive_is_not_the_ranks_time(tmp_path):
    job = training(2, 11)
    call(job, 0, "MPI_Recv", 0, 121, track="listener")
    job.exchange(0, "recv", "MPI_Recv", 0, 121 * MS, track="listener", comm="world", peer=1, tag=9, seq=0)
    report = job.report(tmp_path)
    assert (split(report), found(report)) == ([(0, 10), (0, 10)], [])


def test_what_cannot_be_matched_is_counted_and_is_not_called_waiting(tmp_path):
    job = Simulated(3)
    side(job, 0, "collective", "MPI_Barrier", 0, 10)
    side(job, 1, "collective", "MPI_Barrier", 9, 10)
    side(job, 2, "collective", "MPI_Barrier", 9, 10, seq=None)
    side(job, 0, "send", "MPI_Send", 20, 21, peer=1, tag=1)
    side(job, 1, "recv", "MPI_Recv", 10, 21, peer=0, tag=2)
    side(job, 1, "recv", "MPI_Recv", 21, 22, peer=0, tag=1, comm="another")
    report = job.report(tmp_path)
    counts = report.matching
    assert (counts.matched, counts.unmatched_collectives, counts.unmatched_sends, counts.unmatched_receives) == (
        0,
        3,
        1,
        2,
    )
    assert split(report) == [(0, 11), (0, 13), (0, 1)]


def test_ranks_without_files_do_not_stop_the_others_being_matched(tmp_path):
    job = training(4, 12, lambda job, step: job.work(1, 9))
    report = job.report(tmp_path, traces=job.traces()[:3], size=4, missing_ranks={3: "its host is gone"})
    assert ([finding.rank for finding in found(report)], report.matching.matched) == ([1], 36)


def test_messages_match_the_same_when_they_do_not_all_fit_in_memory(tmp_path, monkeypatch):
    job = training(5, 12, lambda job, step: job.work(2, 9), Simulated.ring)
    at_once = job.report(tmp_path / "at once")
    monkeypatch.setattr(matching, "_ROWS_AT_ONCE", 50)
    assert job.report(tmp_path / "in blocks") == at_once
    assert at_once.matching.matched == 5 * 12 * 2


def horovod_job(late_ms):
    """Three gradients a step, 4 ms apart and in a different order on each rank. Each is done 3 ms after its last."""
    job = Simulated(3)
    for step in range(11):
        with job.step():
            job.work(1, late_ms)
            submitted = {}
            for rank in job.ranks:
                for tensor in ("ab" if rank else "ba") + "c":
                    job.work(rank, 0.5 if tensor != "c" else 8)
                    submitted[rank, tensor] = job.now[rank]
            for (rank, tensor), start in submitted.items():
                end = max(submitted[other, tensor] for other in job.ranks) + 3 * MS
                job.exchange(
                    rank,
                    "collective",
                    "allreduce",
                    start,
                    end,
                    "horovod",
                    comm=f"horovod:{tensor}",
                    seq=step,
                    comm_size=3,
                    wait_start_ns=submitted[rank, "c"] if end > submitted[rank, "c"] else None,
                )
                job.event(rank, "mpi", "MPI_Allreduce", end - MS, end, track="MPI (Horovod, thread 7)")
            job.now = [end] * 3
    for rank in job.ranks:
        job.event(rank, "horovod", "idle polling", 0, job.now[rank])
    return job


@pytest.mark.parametrize("late_ms", [2, 30])
def test_a_horovod_rank_waits_only_once_it_has_submitted_its_last_gradient(tmp_path, late_ms):
    report = horovod_job(late_ms).report(tmp_path)
    assert split(report) == [(10 * late_ms, 30), (0, 30), (10 * late_ms, 30)]
    assert [(finding.rank, finding.evidence["delay_ns"]) for finding in found(report)] == [(1, late_ms * MS)]


def test_blocking_torch_collectives_each_count_their_own_wait(tmp_path):
    def meet(job):
        for size in (100, 200, 300):
            job.work(0, 2)
            job.collective(name="torch.distributed.all_reduce", kind="op", size=size)

    report = training(2, 11, meet=meet).report(tmp_path)
    assert split(report) == [(0, 30), (60, 30)]


def test_bandwidth_leaves_out_waiting_and_the_matrix_counts_what_was_sent(tmp_path):
    def meet(job):
        job.send(0, 1, size=5000)
        job.receive(1, 0, ms=2, size=5000)
        job.collective(4, size=1 << 20)

    report = training(3, 10, lambda job, step: job.work(0, 7), meet).report(tmp_path)
    bands = pl.DataFrame([[b.name, b.min_bytes, b.calls, b.bytes_per_second] for b in report.bandwidth], orient="row")
    assert bands.rows() == [("MPI_Allreduce", 1 << 20, 30, (1 << 20) / 0.004), ("MPI_Recv", 4096, 10, 2.5e6)]
    assert report.matrix.bytes == [[0, 50_000, 0], [0, 0, 0], [0, 0, 0]]
    assert report.matrix.messages[0] == [0, 10, 0]


@pytest.mark.parametrize(("kind", "bands"), [("mpi", 1), ("horovod", 0)])
def test_horovods_fused_tensors_give_no_bandwidth(tmp_path, kind, bands):
    side = {"role": "collective", "kind": kind, "name": "sum", "comm": "c", "comm_size": 2, "seq": 0, "bytes": 4096}
    times = {"start_ns": 0, "wait_start_ns": 0, "end_ns": 1000, "track": "t"}
    trace = Trace(pl.DataFrame([side | times | {"dur_ns": 1000}]), pl.DataFrame([side | times]))
    assert len(analyse(stored_run(tmp_path, [trace, trace])).bandwidth) == bands
