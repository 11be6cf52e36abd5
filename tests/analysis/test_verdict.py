"""Found, clear or unknown, and what a fix would save, on jobs whose answers are known."""

from dataclasses import replace

import msgspec
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mpiprof.analysis.analyse import analyse, critical_path
from mpiprof.analysis.model.job import read_job
from mpiprof.analysis.model.replay import lanes
from mpiprof.clocks.mapping import ClockMap
from mpiprof.gather.outputs import write_outputs
from mpiprof.merge.merge import merge
from mpiprof.rundir.manifest import Clock
from mpiprof.trace import counter_names
from mpiprof.trace.store import open_run
from tests.analysis.simulated import MS, Simulated, found, gpu_training, sampled_training, training
from tests.analysis.step_graphs import Plan, Played, PlayedWithoutSteps, drawn, drawn_pipeline, true_saving
from tests.rigs import traces
from tests.rigs.commands import perfetto
from tests.rigs.environments import public_traces
from tests.rigs.runs import stored_run


def check(plan, directory):
    report, truth = Played(plan).report(directory), true_saving(plan)
    findings = [finding for finding in report.findings if finding.kind != "pipeline_bubble"]
    assert report.replay_error <= 0.03
    assert [finding.evidence["ranks"] for finding in findings] in (
        [[]] if plan.fault is None else [[plan.culprits]] + [[]] * (truth < 0.1)
    )
    for finding in findings:
        if finding.cost_fraction is None:  # With no kernels, no peer and no healthy past, nothing shows hidden work.
            assert plan.on_gpu and plan.first == 1 and (plan.fault == "stage" or plan.replicas == 1)
            assert "cannot be told" in finding.message
        else:
            assert finding.cost_fraction == pytest.approx(truth, abs=max(0.03, truth / 10))
        # A loop's last step is unlike the others, so it alone does not show that a fault is over.
        assert (finding.evidence["since_step"], finding.evidence["still_slow"]) == (plan.first, plan.last >= 23)
        assert (finding.cause == "link", finding.cause == "input") == (plan.fault == "link", plan.fault == "late")
    return report


@settings(max_examples=12, phases=[Phase.generate])  # A smaller seed gives no simpler job.
@given(st.randoms(use_true_random=True), st.sampled_from([8, 8, 8, 16]))
def test_any_mix_of_parallelism_gets_its_culprit_and_its_saving(tmp_path_factory, random, ranks):
    check(drawn(random.randrange(1000, 10**6), ranks), tmp_path_factory.mktemp("graph"))


@settings(max_examples=12, phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def test_a_stage_unlike_the_others_is_charged_only_for_its_fault(tmp_path_factory, random):
    check(drawn_pipeline(random.randrange(1000, 10**6)), tmp_path_factory.mktemp("graph"))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_light_stage_that_always_waits_for_input_is_named(tmp_path, on_gpu):
    plan = Plan(replicas=1, stages=4, microbatches=4, stage_work=(0.8, 1, 1, 1), fault="late", size=0.7, on_gpu=on_gpu)
    assert found(check(plan, tmp_path))


@pytest.mark.parametrize(("work", "is_named"), [(1.12, False), (1.25, True)])
def test_a_stage_with_more_work_by_design_is_named_from_a_tenth(tmp_path, work, is_named):
    plan = Plan(replicas=1, stages=2, microbatches=2, stage_work=(1, work))
    assert [each.evidence["stage"] for each in found(Played(plan).report(tmp_path))] == [1] * is_named


def test_a_fault_beside_a_heavy_stage_is_priced_with_that_stage_as_it_is(tmp_path):
    plan = Plan(replicas=1, stages=2, microbatches=4, stage_work=(1, 1.4), fault="slow", size=1.2, first=9)
    by_rank = {finding.rank: finding for finding in found(Played(plan).report(tmp_path))}
    assert [by_rank[rank].evidence["since_step"] for rank in (0, 1)] == [9, 1]
    assert by_rank[0].cost_fraction == pytest.approx(true_saving(plan), abs=0.01)


@pytest.mark.parametrize("fault", [None, "late", "slow"])
@pytest.mark.parametrize(("stages", "microbatches"), [(2, 4), (4, 3), (4, 8)])
def test_a_pipeline_without_steps_is_judged_by_whole_iterations(tmp_path, stages, microbatches, fault):
    plan = Plan(replicas=1, stages=stages, microbatches=microbatches, fault=fault, size=2)
    findings = found(PlayedWithoutSteps(plan).report(tmp_path))
    expected = [(0, pytest.approx(true_saving(plan), abs=0.03))] if fault else []
    assert [(finding.rank, finding.cost_fraction) for finding in findings] == expected


def test_a_delay_too_small_to_report_is_not_taken_as_fixed(tmp_path):
    def extra(job, step):
        job.work(1, 5)
        job.work(2, 4 * (step > 90))

    [finding] = found(training(4, 101, lambda job, step: extra(job, step) if step > 30 else None).report(tmp_path))
    assert finding.cost_fraction == pytest.approx((60 * 5 + 11) / (100 * 11 + 71 * 5), abs=0.002)


@pytest.mark.thorough
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("seed", "ranks"), [(2000, 64), (2001, 64), (2002, 256), (2003, 1024)])
def test_so_does_a_large_job(tmp_path, seed, ranks):
    check(drawn(seed, ranks), tmp_path)


@pytest.mark.parametrize(("seed", "ranks"), [(52377, 16), (15300, 8)])
def test_a_stage_that_was_always_slow_and_a_fault_that_ends_just_before_the_job(tmp_path, seed, ranks):
    check(drawn(seed, ranks), tmp_path)


def test_a_slow_link_between_hosts_is_named_from_a_tenth(tmp_path):
    plan = drawn(5062, 8)
    assert 0.1 < true_saving(plan) < 0.12 and found(check(plan, tmp_path))


@pytest.mark.parametrize("first", [1, 9])
@pytest.mark.parametrize("fault", ["slow", "late"])
def test_compute_behind_a_waiting_allreduce_is_not_taken_for_a_saving(tmp_path, fault, first):
    check(Plan(replicas=2, on_gpu=True, fault=fault, rank=1, first=first), tmp_path)


def test_a_sample_of_the_steps_prices_the_whole_run(tmp_path, monkeypatch):
    monkeypatch.setattr(lanes, "_SIDES_PLAYED", 100)
    job = training(2, 200, lambda job, step: job.work(1, 9 * (step > 100)))
    [finding] = found(job.report(tmp_path))
    assert read_job(open_run(tmp_path)).sample.sum() < 60
    assert (finding.cost_fraction, finding.evidence["since_step"]) == (round(900 / (900 + 199 * 11), 4), 101)


def test_a_slow_group_with_no_second_one_is_a_slow_network(tmp_path):
    plan = Plan(replicas=4, fault="link", rank=2, size=5, first=9)
    report = Played(plan).report(tmp_path)
    [finding] = report.findings
    assert (report.verdict_state, finding.kind, finding.rank) == ("found", "slow_network", None)
    assert finding.evidence["groups"] == [{"name": "dp0", "ranks": [0, 1, 2, 3]}]
    assert finding.cost_fraction == pytest.approx(true_saving(plan), abs=0.01)


def test_a_step_that_also_reduces_the_loss_has_the_slow_network_too(tmp_path):
    def meet(job):
        job.collective(21 if job.steps > 20 else 1)
        if job.steps % 4 == 0:
            job.collective(0.01, size=4)

    [finding] = training(2, 41, meet=meet).report(tmp_path).findings
    assert (finding.kind, finding.cost_fraction) == ("slow_network", pytest.approx(420 / (420 + 40 * 11), abs=0.01))


def test_groups_have_their_bytes_waits_and_bus_bandwidth(tmp_path):
    job = training(4, 10, lambda job, step: job.work(3, 8), lambda job: job.collective(2, [2, 3], "abc"))
    [group] = job.report(tmp_path, lambda rank: {"group_names": {"abc": "tp"}}).groups
    assert (group.name, group.ranks, group.bytes) == ("tp", [2, 3], 10 << 20)
    assert (group.wait_ns, group.transfer_ns, group.bus_bytes_per_second) == (40 * MS, 20 * MS, (1 << 20) / 0.002)


@pytest.mark.parametrize(("stages", "microbatches"), [(2, 2), (4, 6)])
def test_a_healthy_pipeline_has_its_bubble_and_no_straggler(tmp_path, stages, microbatches):
    plan = Plan(replicas=2, stages=stages, microbatches=microbatches, noise=0)
    [finding] = Played(plan).report(tmp_path).findings
    assert finding.kind == "pipeline_bubble"
    assert finding.cost_fraction == pytest.approx((stages - 1) / (microbatches + stages - 1), abs=0.025)
    heavy = Played(replace(plan, fault="stage", rank=2, size=1)).report(tmp_path / "heavy")
    assert [(each.rank, each.evidence["stage"]) for each in found(heavy)] == [(None, 1)]


def test_sharing_extra_work_saves_less_than_losing_it(tmp_path):
    [finding] = found(training(2, 20, lambda job, step: job.work(0, 40, "forward")).report(tmp_path))
    assert (finding.cost_fraction, finding.evidence["cost_fraction_if_shared"]) == (
        round(40 / 51, 4),
        round(20 / 51, 4),
    )
    assert finding.message.endswith("Sharing it would save 39%.")


def test_sequences_of_unlike_length_are_priced_by_evening_them_out(tmp_path):
    lengths = [[20 + (step * 37 + rank * 53) * (rank + 1) % 80 for rank in range(4)] for step in range(41)]
    job = training(4, 40, lambda job, step: [job.work(rank, lengths[step][rank]) for rank in job.ranks])
    [finding] = found(job.report(tmp_path))
    saved = sum(max(step) - sum(step) / 4 for step in lengths[2:]) / sum(max(step) + 11 for step in lengths[2:])
    assert (finding.rank, finding.evidence["pattern"]) == (None, "rotating")
    assert finding.cost_fraction == pytest.approx(saved, abs=0.03)


@pytest.mark.parametrize(
    ("before_ms", "after_ms", "expected"), [((0, 0), (200, 350), [(1, 150 * MS)]), ((10, 60), (60, 10), [])]
)
def test_work_beside_an_allreduce_counts_as_work(tmp_path, before_ms, after_ms, expected):
    job = Simulated(2)
    for seq in range(12):
        with job.step():
            posted = [now + ms * MS for now, ms in zip(job.now, before_ms, strict=True)]
            for rank in job.ranks:
                waits = posted[rank] + after_ms[rank] * MS
                job.now[rank] = max(waits, max(posted) + MS)
                columns = {"comm": "world", "comm_size": 2, "seq": seq, "wait_start_ns": waits}
                job.exchange(rank, "collective", "MPI_Iallreduce", posted[rank], job.now[rank], **columns)
    report = job.report(tmp_path)
    assert [(finding.rank, finding.evidence["delay_ns"]) for finding in found(report)] == expected
    assert report.verdict_state == ("found" if expected else "clear")


def test_launches_alone_give_no_all_clear(tmp_path):
    def launch(job):
        for rank in job.ranks:
            job.exchange(rank, "launch", "AllReduce", job.now[rank] - 1, job.now[rank] - 1, "nccl")

    report = training(2, 20, lambda job, step: step > 8 and launch(job)).report(tmp_path)
    [gap] = report.coverage.gaps
    assert (report.verdict_state, report.coverage.fraction, gap.steps) == ("unknown", round(7 / 19, 4), (9, 20))
    assert "NCCL 2.27.3" in report.verdict


@pytest.mark.parametrize(
    ("manifest", "info", "said"),
    [
        ({"size": 4, "missing_ranks": {3: "its host is gone"}}, {}, "too little was recorded of some ranks (rank 3)"),
        ({"disabled": ["torch-collectives"]}, {}, "--disable torch-collectives hides waiting"),
        ({}, {"warnings": ["A hook failed."], "warning_codes": ["waits_unseen"]}, "A hook failed (ranks 0-2)"),
    ],
)
def test_what_hides_waiting_makes_the_verdict_unknown(tmp_path, manifest, info, said):
    report = training(3, 12).report(tmp_path, lambda rank: info, **manifest)
    assert (report.verdict_state, report.coverage.fraction, said in report.verdict) == ("unknown", 0, True)


def test_a_rank_that_is_always_waited_for_is_never_cleared(tmp_path):
    job = training(4, 40, lambda job, step: job.work(3, 5))
    for rank in job.ranks:  # The scheduler explains it, so it is no straggler.
        job.counter(rank, "cpu", 0.33 if rank == 3 else 0.5)
        job.counter(rank, "cpu_wait", 0.67 if rank == 3 else 0.5)
    report = job.report(tmp_path)
    assert (report.verdict_state, "rank 3 is steadily the last to arrive" in report.verdict) == ("unknown", True)


@pytest.mark.parametrize(("cpu", "cpu_wait", "state"), [(1.1, 0.6, "found"), (0.3, 0.7, "unknown")])
def test_an_uneven_delay_from_midway_on_a_busy_host_is_never_cleared(tmp_path, cpu, cpu_wait, state):
    """Most of the first one's queueing is that of its loader's workers."""
    job = training(2, 100, lambda job, step: job.work(1, (30, 150, 70, 110)[step % 4] * (step > 40)))
    for rank, levels in enumerate([(0.25, 0.45), (cpu, cpu_wait)]):
        job.counter(rank, "cpu", levels[0])
        job.counter(rank, "cpu_wait", levels[1])
    report = job.report(tmp_path)
    assert report.verdict_state == state and "rank 1 " in report.verdict


def test_the_timeline_marks_the_rank_that_each_step_waited_for(tmp_path):
    training(3, 12, lambda job, step: job.work(step % 3, 30)).report(tmp_path)
    run = open_run(tmp_path)
    expected = [(step % 3, 41 * MS * (step - 1), 41 * MS * step) for step in range(2, 13)]
    path = critical_path(read_job(run))
    assert [(rank, start) for rank, start, end in path if end - start >= 40 * MS] == [each[:2] for each in expected]
    assert sum(end - start for _, start, end in path) == 11 * 41 * MS
    write_outputs(run)
    query = "select s.name from slice s join track t on t.id = track_id where t.name = 'Critical path' order by ts"
    assert [row["name"] for row in perfetto(run.directory.timeline, query)[0]] == [f"rank {r}" for r, _, _ in path]


@pytest.mark.parametrize(
    ("build", "rank", "cost"),
    [
        (lambda to: traces.pipeline().write(to), 2, 0.41),
        (lambda to: traces.pipeline(slow=None).write(to), None, None),
        (lambda to: traces.tensor_parallel().write(to), 1, 0.32),
        (lambda to: traces.data_parallel(slow=1).write(to, "nsys"), 1, 0.33),
        (lambda to: traces.host_collectives(to), 1, 0.5),
        (lambda to: traces.horovod_timeline(to / "timeline.json"), 3, 0.49),
        (lambda to: traces.late_capture(1).write(to), None, None),
        (lambda to: traces.late_capture(4).write(to), None, None),
    ],
)
def test_merged_traces_get_the_same_verdict(tmp_path, build, rank, cost):
    (tmp_path / "in").mkdir()
    report = analyse(merge([build(tmp_path / "in")], tmp_path / "run").run)
    expected = [(rank, pytest.approx(cost, abs=0.015))] if cost else []
    assert [(finding.rank, finding.cost_fraction) for finding in found(report)] == expected


def test_the_heavy_last_stage_of_a_real_pipeline_is_one_finding(tmp_path):
    report = analyse(merge([public_traces().parent / "cases/real/pipeline-4x2"], tmp_path / "run").run)
    [finding] = found(report)
    assert (finding.rank, finding.evidence["ranks"], finding.cause) == (None, [6, 7], "compute")
    assert finding.evidence["cost_fraction_if_shared"] == pytest.approx(0.15, abs=0.03)  # its authors' own replay


@pytest.mark.parametrize(("setup_ms", "cost", "basis"), [(300, 20 / 31, "the loop"), (3000, 580 / 3930, "the run")])
def test_without_steps_a_cost_leaves_out_start_up_unless_that_is_most_of_the_run(tmp_path, setup_ms, cost, basis):
    job = training(2, 30, lambda job, step: (job.everyone(setup_ms * (step == 1)), job.work(1, 20)), marked=False)
    for rank in job.ranks:
        job.event(rank, "mpi", "MPI_Init", 0, 0)
    [finding] = found(job.report(tmp_path))
    assert finding.cost_fraction == pytest.approx(cost, abs=0.001) and f"% of {basis}." in finding.message


@pytest.mark.parametrize("kind", ["slowdown", "slow_network"])
def test_a_job_that_was_quick_only_as_it_began_is_not_clear(tmp_path, kind):
    def meet(job):
        job.everyone(20 * (job.steps > 25 and kind == "slowdown"))
        job.collective(1 + 20 * (job.steps > 25 and kind == "slow_network"))

    [finding] = training(2, 1000, meet=meet).report(tmp_path).findings
    assert (finding.kind, finding.evidence["since_step"]) == (kind, 26)
    assert finding.cost_fraction == pytest.approx(975 * 20 / (999 * 11 + 975 * 20), abs=0.005)


def without_rank(job, directory, gone):
    run = stored_run(directory, job.traces())
    ranks = [info for info in run.manifest.ranks if info.rank != gone]
    return analyse(replace(run, manifest=msgspec.structs.replace(run.manifest, ranks=ranks)))


def test_waits_for_a_rank_that_was_not_recorded_are_no_slow_network(tmp_path):
    report = without_rank(Played(Plan(fault="slow", rank=2, size=1, first=10)), tmp_path, gone=2)
    assert (report.verdict_state, report.findings) == ("unknown", [])


def test_a_peer_whose_partner_was_not_recorded_does_not_spoil_the_saving(tmp_path):
    plan = Plan(shards=2, fault="late", rank=6, size=0.7)
    [finding] = found(without_rank(Played(plan), tmp_path, gone=1))
    assert finding.cost_fraction == pytest.approx(true_saving(plan), abs=0.01)


def test_messages_between_clocks_that_nothing_ties_give_no_slow_network_and_no_false_saving(tmp_path):
    plan = Plan(replicas=2, stages=4, microbatches=3, on_gpu=True, fault="slow", rank=1, size=0.8, first=7)
    job = Played(plan)
    skewed = [ClockMap(rank * 7 % 5 * MS).trace(trace) for rank, trace in enumerate(job.traces())]
    [finding] = job.report(tmp_path, lambda rank: {"clock": Clock("wall clock", None)}, skewed).findings
    assert (finding.rank, finding.cost_fraction) == (1, pytest.approx(true_saving(plan), abs=0.01))


def test_without_steps_or_kernels_what_a_gpu_hid_behind_its_waits_is_not_priced(tmp_path):
    job = Played(Plan(on_gpu=True, fault="slow", rank=2, size=1))
    job.events = [[event for event in events if event["kind"] != "step"] for events in job.events]
    [finding] = found(job.report(tmp_path))
    assert (finding.rank, finding.cost_fraction) == (2, None) and "by up to" in finding.message


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize(("late_ms", "state"), [(0, "clear"), (6, "unknown")])
def test_ranks_that_wait_where_nothing_records_it_get_no_all_clear(tmp_path, size, late_ms, state):
    def meet_in_a_store(job, step):
        job.code(1, late_ms, "augment")
        for rank in job.ranks:
            job.code(rank, (job.now[1] - job.now[rank]) / MS, "exchange", running=False)

    report = sampled_training(size, 60, meet_in_a_store).report(tmp_path)
    assert report.verdict_state == state
    assert ("rank 1 sleeps or waits in exchange (train.py:8) for 0%" in report.verdict) == bool(late_ms)


def test_a_rank_that_sleeps_less_and_then_waits_in_a_recorded_call_is_only_quicker(tmp_path):
    def load(job, step):
        for rank in job.ranks[1:]:
            job.code(rank, 3, "load", running=False)

    assert sampled_training(8, 300, load).report(tmp_path).verdict_state == "clear"


@pytest.mark.parametrize(("busy_percent", "state"), [(60, "unknown"), (98, "clear")])
def test_a_host_that_sleeps_where_another_does_not_may_only_be_waiting_for_its_gpu(tmp_path, busy_percent, state):
    def sleep(job, step):
        for rank in job.ranks:
            job.code(rank, 10, "augment" if rank == 1 else "exchange", running=rank == 1)

    job = gpu_training(3, 60, sleep)
    for rank in job.ranks:
        job.counter(rank, counter_names.GPU_USE, busy_percent)
    assert job.report(tmp_path).verdict_state == state


def test_ranks_without_steps_are_said_to_lack_them(tmp_path):
    job = training(4, 20)
    job.events[3] = [event for event in job.events[3] if event["kind"] != "step"]
    report = job.report(tmp_path)
    assert report.verdict_state == "unknown" and "no steps to compare" in report.verdict
    assert [gap.ranks for gap in report.coverage.gaps] == [[3]]
