"""The verdict where only the steps' summaries are left: in a large job, and in the middle of a long one."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mpiprof.analysis.analyse import analyse
from mpiprof.analysis.focus import focused
from mpiprof.analysis.model.time_breakdown import TimeBreakdown
from mpiprof.rundir.paths import MPI_JOURNAL, RunDir
from mpiprof.trace import counter_names
from mpiprof.trace.overview import SUMS, Overview
from mpiprof.trace.store import open_run, write_rank
from mpiprof.trace.tables import GAPS, INPUT, conform
from tests.analysis.simulated import MS, Simulated, found, gpu_training
from tests.analysis.step_graphs import Plan, Played, drawn, saving_between, true_saving
from tests.rigs.runs import stored_run


def as_a_large_job(job, directory):
    return analyse(focused(stored_run(directory, job.traces()), most_ranks=1))


def without_its_middle(job, directory, most_ranks=1024):
    run, is_dropped = stored_run(directory, job.traces()), pl.col("step").is_between(7, 19)
    infos = []
    for info in run.manifest.ranks:
        trace = run.trace(info)
        gap = trace.events.filter(is_dropped, kind="step").select(
            source=pl.lit("nccl" if job.plan.on_gpu else MPI_JOURNAL),
            start_ns=pl.col("start_ns").min() + 1,
            end_ns=(pl.col("start_ns") + pl.col("dur_ns")).max() - 1,
        )
        events = trace.events.filter(~(is_dropped & pl.col("kind").is_in(["mpi", "nccl"])).fill_null(False))
        # The probe's journal may keep a launch for longer than NCCL's keeps its operation.
        exchanges = trace.exchanges.filter(~is_dropped.fill_null(False) | job.plan.on_gpu)
        exchanges = exchanges.with_columns(role=pl.when(is_dropped).then(pl.lit("launch")).otherwise("role"))
        trace = replace(trace, events=events, exchanges=exchanges, gaps=conform(gap, GAPS))
        infos.append(write_rank(RunDir(directory), info, trace))
    run.manifest.ranks[:] = infos
    return analyse(focused(replace(open_run(directory), manifest=run.manifest), most_ranks))


def check(plan, report):
    """It may know less than the events would tell, but what it says is true."""
    truth, findings = true_saving(plan), found(report) + found(report, "slow_network")
    assert truth < 0.1 or report.verdict_state != "clear"
    for finding in findings:
        assert plan.fault and (finding.kind == "slow_network") <= (plan.fault == "link")
        assert set(finding.evidence.get("ranks", [])) <= set(plan.culprits)
        assert finding.cost_fraction in (None, pytest.approx(truth, abs=max(0.03, truth / 10)))
    return findings


@pytest.mark.parametrize("view", [as_a_large_job, without_its_middle])
@settings(max_examples=8, phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def test_summaries_give_no_false_all_clear_and_no_wrong_figure(tmp_path_factory, view, random):
    plan = drawn(random.randrange(1000, 10**6), 8)
    check(plan, view(Played(plan), tmp_path_factory.mktemp("graph")))


@pytest.mark.parametrize("view", [as_a_large_job, without_its_middle])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_slow_link_shows_in_the_summaries_as_a_slow_network(tmp_path, view, on_gpu):
    plan = Plan(shards=2, on_gpu=on_gpu, fault="link", rank=3, size=4, first=8, last=18)
    [finding] = check(plan, view(Played(plan), tmp_path))
    assert finding.cost_fraction and finding.evidence["since_step"] == 8 and "Only summaries" in finding.message


def test_a_large_job_is_priced_by_the_few_ranks_that_show_what_a_gpu_hid(tmp_path):
    plan = Plan(replicas=12, on_gpu=True, fault="slow", rank=7)
    [finding] = check(plan, as_a_large_job(Played(plan), tmp_path))
    assert finding.cost_fraction


def test_a_host_that_runs_ahead_by_turns_gives_its_gpu_no_uneven_work():
    lengths = np.array([[20.0, 140, 90, 70], [60, 100, 70, 90], [30, 130, 80, 80]])
    sums = {name: np.zeros((3, 4)) for name in SUMS} | {"count": np.ones((3, 4)), "gpu_comm_ns": np.full((3, 4), 50.0)}
    times = TimeBreakdown([0, 1, 2], 4)
    sums |= {"dur_ns": lengths.copy(), "length_ns": lengths}
    times.enter_overview(Overview([0, 1, 2], np.arange(1, 5), 4, np.zeros((3, 4), np.int64), sums))
    times.split_summarised()
    assert times.length.tolist() == [[50, 110, 80, 80]] * 3 and (times.blocked == 50).all()


@pytest.mark.parametrize(("fault", "first", "last"), [("slow", 6, 16), ("late", 10, 24), ("link", 1, 24)])
def test_a_fault_on_both_sides_of_the_dropped_events_is_priced_whole(tmp_path, fault, first, last):
    plan = Plan(shards=2, fault=fault, rank=3, size=4 if fault == "link" else 1, first=first, last=last)
    [finding] = check(plan, without_its_middle(Played(plan), tmp_path))
    assert finding.rank == 3 and finding.cost_fraction


def test_a_large_job_whose_link_was_always_slow_is_not_clear(tmp_path):
    report = as_a_large_job(Played(Plan(shards=2, fault="link", rank=3, size=4)), tmp_path)
    assert report.verdict_state == "unknown" and "do not show whether a link is why" in report.verdict


@pytest.mark.parametrize("most_ranks", [1, 1024])
def test_launches_whose_operations_were_dropped_leave_the_steps_covered(tmp_path, most_ranks):
    report = without_its_middle(Played(Plan(on_gpu=True)), tmp_path, most_ranks)
    assert (report.verdict_state, report.coverage.fraction) == ("clear", 1)


def far_ahead(slow_from):
    """Hosts launch a step in 1 ms, and wait for their GPUs after every tenth."""
    job, host = Simulated(4), 0
    job.plan, job.step_ends = Plan(on_gpu=True), [[] for _ in job.ranks]
    for step in range(1, 61):
        job.everyone(30)
        job.collective(12 if step >= slow_from else 2, name="AllReduce", kind="nccl")
        start, host = host, host + MS if step % 10 else job.now[0]
        for rank in job.ranks:
            job.events[rank][-1]["enqueue_ns"] = job.exchanges[rank][-1]["enqueue_ns"] = start + 1
            job.event(rank, "step", "step", start, host, step=step)
            job.step_ends[rank].append(job.now[rank])
    return job


@pytest.mark.parametrize("read", [as_a_large_job, without_its_middle])
def test_a_host_that_waits_for_its_gpu_to_catch_up_is_no_stall(tmp_path, read):
    assert not found(read(far_ahead(99), tmp_path), "stall")


def test_a_large_job_has_the_steps_of_its_gpus(tmp_path):
    [finding] = as_a_large_job(far_ahead(31), tmp_path).findings
    assert (finding.kind, finding.evidence["since_step"]) == ("slow_network", 31)
    assert finding.cost_fraction == pytest.approx(saving_between(far_ahead(31), far_ahead(99)), abs=0.02)


@pytest.mark.parametrize(("busy_percent", "costs"), [(50, [pytest.approx(0.5, abs=0.02)]), (100, [])])
def test_a_large_job_is_input_bound_as_far_as_its_gpus_idle(tmp_path, busy_percent, costs):
    job = gpu_training(4, 40, after=lambda job, step: [job.own(rank, 30, INPUT) for rank in job.ranks])
    for rank in job.ranks:
        job.counter(rank, counter_names.GPU_USE, busy_percent)
    assert [finding.cost_fraction for finding in found(as_a_large_job(job, tmp_path), "input_bound")] == costs
