"""Ranks that have no more work than the others, and hold them up by when they do it."""

from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.analysis.simulated import MS, Simulated, found
from tests.analysis.step_graphs import saving_between


def by_messages(job, serve):
    for worker in job.ranks[1:]:
        job.send(worker, 0)
        job.receive(0, worker, ms=0.01)
    serve()
    for worker in job.ranks[1:]:
        job.send(0, worker)
        job.receive(worker, 0, ms=0.01)


def by_collectives(job, serve):
    job.collective(0.01)
    serve()
    job.collective(0.01, name="MPI_Barrier")


def by_reduce(job, serve):
    """A worker hands its part over and goes on, to wait for the answer."""
    last = max(job.now)
    for rank in job.ranks:
        start, job.now[rank] = job.now[rank], (job.now[rank] if rank else last) + 10_000
        job.event(rank, "mpi", "MPI_Reduce", start, job.now[rank])
        keys = {"comm": "sums", "comm_size": len(job.ranks), "seq": len(job.step_ends[0]), "root": 0}
        job.exchange(rank, "collective", "MPI_Reduce", start, job.now[rank], **keys)
    serve()
    answered = job.now[0] + 10_000
    for rank in job.ranks:
        start, job.now[rank] = job.now[rank], answered
        job.event(rank, "mpi", "MPI_Bcast", start, answered)
        job.exchange(rank, "collective", "MPI_Bcast", start, answered, **keys | {"comm": "answers"})


def served(size, serial_ms, meet=by_messages, marked=True, slow_ms=0):
    """Workers compute for 30 ms, and then wait while rank 0 does `serial_ms(step)`."""
    job = Simulated(size)
    job.step_ends = [[] for _ in job.ranks]
    for step in range(1, 41):
        with job.step() if marked else nullcontext():
            for worker in job.ranks[1:]:
                job.code(worker, 30 + slow_ms * (worker == 2), "gradient")
            meet(job, lambda step=step: job.code(0, serial_ms(step), "update"))
        for ends, now in zip(job.step_ends, job.now, strict=True):
            ends.append(now)
    return job


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sampled_from([3, 4, 9]), st.integers(8, 90), st.sampled_from([by_messages, by_collectives]), st.booleans())
def test_a_server_is_charged_for_all_the_work_that_its_workers_wait_for(tmp_path_factory, size, ms, meet, marked):
    job, cured = (served(size, lambda step, each=each: each, meet, marked) for each in (ms, 0))
    [finding] = found(job.report(tmp_path_factory.mktemp("run")))
    assert (finding.rank, finding.evidence["frame"]["function"]) == (0, "update")
    assert finding.cost_fraction == pytest.approx(saving_between(job, cured), abs=0.025)


def test_a_server_that_became_slow_says_when(tmp_path):
    [finding] = found(served(4, lambda step: 0.1 + 25 * (step > 20), by_collectives).report(tmp_path))
    assert (finding.rank, finding.evidence["since_step"]) == (0, 21)
    assert finding.evidence["delay_ns"] == pytest.approx(25.1 * MS) and "Let the others work" in finding.remedy


def test_a_root_needs_all_its_workers_and_not_only_the_last(tmp_path):
    [finding] = found(served(3, lambda step: 30, by_reduce, slow_ms=0.5).report(tmp_path))
    assert (finding.rank, finding.cost_fraction) == (0, pytest.approx(0.5, abs=0.01))


@pytest.mark.parametrize("meet", [by_messages, by_collectives])
@pytest.mark.parametrize("marked", [True, False])
def test_a_server_that_only_waits_is_not_named_and_neither_is_the_worker_it_hears_first(tmp_path, meet, marked):
    report = served(4, lambda step: 0.5, meet, marked).report(tmp_path)
    assert report.verdict_state != "unknown" and not found(report)


@pytest.mark.parametrize("marked", [True, False])
def test_a_server_that_passes_a_workers_delay_on_is_not_named(tmp_path, marked):
    [finding] = found(served(4, lambda step: 0.5, marked=marked, slow_ms=30).report(tmp_path))
    assert finding.rank == 2


def test_a_slow_server_and_a_slow_worker_each_have_their_cost(tmp_path):
    findings = found(served(4, lambda step: 30, by_collectives, slow_ms=20).report(tmp_path))
    costs = {finding.rank: finding.cost_fraction for finding in findings}
    assert costs == pytest.approx({0: 30 / 80, 2: 20 / 80}, abs=0.01)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_ranks_that_all_take_turns_get_no_all_clear(tmp_path, size):
    job = Simulated(size)
    for _ in range(40):
        with job.step():
            for rank in job.ranks:
                job.work(rank, 10)
                job.collective(0.001)
    report = job.report(tmp_path)
    assert (report.verdict_state, found(report)) == ("unknown", [])
    assert f"take turns: each waits for others for {1 - 1 / size:.0%}"[:-2] in report.verdict
