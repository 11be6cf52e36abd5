"""Transfers that run beside kernels, as a trace of DDP shows them. The truth is the same job without the fault."""

import tempfile
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.analysis.simulated import MS, Simulated, found

STEPS = 12


class Ddp(Simulated):
    """The host enqueues a whole step at once. A bucket crosses when it is ready everywhere and the last has crossed."""

    def __init__(self, size, buckets, transfer_ms, slower=1.0, late_ms=0, network=lambda step: 1):
        super().__init__(size)
        for step in range(1, STEPS + 1):
            with self.step():
                self._step(buckets, transfer_ms * network(step), slower, late_ms)
            self.first_step_ns = self.now[0] if step == 1 else self.first_step_ns

    def _step(self, buckets, transfer_ms, slower, late_ms):
        self.work(1, late_ms, "load_batch")
        launches = [count(now) for now in self.now]

        def compute(ms):
            for rank in self.ranks:
                self.work(rank, ms * (slower if rank == 1 else 1), "gemm", "kernel", enqueue_ns=next(launches[rank]))

        compute(20)
        free = 0
        for _ in range(buckets):
            compute(40 / buckets)
            computed, self.now = self.now, [max(now, free) for now in self.now]
            self.collective(transfer_ms / buckets, name="ncclDevKernel_AllReduce", kind="kernel")
            for rank in self.ranks:
                self.exchanges[rank][-1]["enqueue_ns"] = next(launches[rank])
            free, self.now = self.now[0], computed
        self.now = [free] * len(self.ranks)
        compute(0.01)


def saving(job, cured):
    return 1 - (cured.now[0] - cured.first_step_ns) / (job.now[0] - job.first_step_ns)


@settings(max_examples=25)
@given(
    size=st.integers(2, 4),
    buckets=st.integers(1, 8),
    transfer_ms=st.sampled_from([4, 20, 40, 60]),
    fault=st.sampled_from([{"slower": 1.4}, {"slower": 2.5}, {"late_ms": 15}, {"late_ms": 80}]),
)
def test_a_straggler_costs_the_transfers_that_its_peers_could_have_hidden_too(size, buckets, transfer_ms, fault):
    job = Ddp(size, buckets, transfer_ms, **fault)
    with tempfile.TemporaryDirectory() as directory:
        report = job.report(Path(directory))
    [finding] = found(report)
    assert finding.rank == 1 and report.replay_error < 0.001
    assert finding.cost_fraction == pytest.approx(saving(job, Ddp(size, buckets, transfer_ms)), abs=0.005)


def test_without_launches_the_saving_is_the_difference_in_work(tmp_path):
    job = Ddp(2, 4, 20, slower=1.4)
    traces = [replace(trace, exchanges=trace.exchanges.with_columns(enqueue_ns=None)) for trace in job.traces()]
    report = job.report(tmp_path, traces=traces)
    assert report.replay_error is None
    assert found(report)[0].cost_fraction == pytest.approx(saving(job, Ddp(2, 4, 20)), abs=0.005)


def test_a_slow_network_costs_only_what_the_kernels_do_not_hide(tmp_path):
    job = Ddp(2, 4, 30, network=lambda step: 3 if step > 6 else 1)
    [finding] = found(job.report(tmp_path), "slow_network")
    assert finding.cost_fraction == pytest.approx(saving(job, Ddp(2, 4, 30)), abs=0.005)


class Experts(Simulated):
    """After each layer, pairs exchange tokens and wait for that. Gradients cross between the pairs meanwhile."""

    def __init__(self, slower):
        super().__init__(4)
        for step in range(1, STEPS + 1):
            with self.step():
                averaged = list(self.now)
                for _ in range(4):
                    for rank in self.ranks:
                        self.work(rank, 6 * (slower if rank == 2 else 1), "gemm", "kernel")
                    computed, self.now = self.now, list(map(max, self.now, averaged))
                    self._in_groups(3.4, [0, 2], [1, 3])
                    for rank in self.ranks:
                        self.exchanges[rank][-1]["enqueue_ns"] = computed[rank]
                    averaged, self.now = self.now, computed
                    self._in_groups(1.3, [0, 1], [2, 3])
                self.now = list(map(max, self.now, averaged))
                self.everyone(0.5, "norm", kind="kernel")
                self._in_groups(0.3, [0, 1, 2, 3])
            self.first_step_ns = self.now[0] if step == 1 else self.first_step_ns

    def _in_groups(self, ms, *groups):
        for ranks in groups:
            self.collective(ms, ranks, str(ranks), "ncclDevKernel_AllReduce", "kernel")


def test_a_transfer_that_ends_during_anothers_stall_was_not_needed_there(tmp_path):
    report = Experts(1.5).report(tmp_path)
    [finding] = found(report)
    assert report.replay_error < 0.001
    assert finding.cost_fraction == pytest.approx(saving(Experts(1.5), Experts(1)), abs=0.005)


def test_a_capture_whose_hosts_run_ahead_has_the_steps_of_its_gpus(tmp_path):
    """The GPUs begin with a step that was launched before the capture, and a host launches one in 2 ms."""
    job = Simulated(2)
    for step in range(STEPS + 1):
        launched = {"enqueue_ns": 2 * (step - 1) * MS + 1 if step else None}
        for rank in job.ranks:
            job.work(rank, 20 + 10 * rank, "gemm", "kernel", **launched)
        job.collective(name="ncclDevKernel_AllReduce", kind="kernel")
        for rank in job.ranks:
            job.exchanges[rank][-1] |= launched
            job.events[rank][-1] |= launched
            if step:
                job.event(rank, "step", "step", 2 * (step - 1) * MS, 2 * step * MS, step=step)
    report = job.report(tmp_path, imported=True)
    assert (report.step_time.count, report.step_time.min_ns, report.step_time.max_ns) == (STEPS, 31 * MS, 31 * MS)
    assert report.breakdown.waiting_ns == STEPS * 5 * MS
    assert found(report)[0].cost_fraction == pytest.approx(10 / 31, abs=0.001)
