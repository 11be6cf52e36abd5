"""Jobs with no straggler that are slow all the same."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpiprof.analysis.compare.diff import diff
from mpiprof.rundir.paths import RunDir
from mpiprof.trace.store import open_run
from mpiprof.trace.tables import OWN_TIME
from mpiprof.writers.text.diff import diff_text
from mpiprof.writers.text.summary import summary
from tests.analysis.simulated import MS, Simulated, found, gpu_training, on_all, sampled_training, training


def stall(phase, ms=300, every=10):
    return on_all(ms, "hook", lambda step: step % every == 0, phase=phase, running=False)


def compared(directory, a, b):
    for name, job in {"a": a, "b": b}.items():
        job.report(directory / name)
    return diff(open_run(directory / "a"), open_run(directory / "b"))


@settings(max_examples=6)
@given(st.sampled_from(["checkpoint", "evaluation"]), st.sampled_from(["extra", "between"]), st.integers(100, 900))
def test_a_regular_stall_leads_the_summary_and_has_its_part_of_the_wall_clock(tmp_path_factory, phase, place, ms):
    directory = tmp_path_factory.mktemp("run")
    report = sampled_training(2, 45, **{place: stall(phase, ms)}).report(directory)
    [finding] = report.findings
    assert (finding.kind, finding.cause, finding.evidence["every_steps"]) == ("stall", phase, 10)
    assert finding.cost_fraction == pytest.approx(4 * ms / (4 * ms + 44 * 21), abs=0.02)
    assert finding.evidence["frame"]["function"] == "hook"
    assert summary(report, RunDir(directory)).startswith(finding.message)
    parts = msgspec.structs.asdict(report.wall_time)
    assert parts.pop("total_ns") == sum(parts.values()) == (1000 + 45 * 21 + 4 * ms) * MS
    assert (parts[f"{phase}_ns"], parts["startup_ns"]) == pytest.approx((4 * ms * MS, 1000 * MS), rel=0.04)
    assert report.breakdown.compute_ns / report.breakdown.steps == pytest.approx(20 * MS, rel=0.04)


def test_a_healthy_job_has_no_finding_and_its_steps_have_their_phases(tmp_path):
    report = sampled_training(2, 45).report(tmp_path)
    assert (report.findings, report.hot_line) == ([], None)
    assert (report.step_phases.forward_ns, report.step_phases.backward_ns) == pytest.approx((8 * MS, 12 * MS), rel=0.1)


def test_too_few_samples_give_no_phases(tmp_path):
    assert sampled_training(8, 10).report(tmp_path).step_phases is None


def test_a_line_that_takes_most_of_every_ranks_step_is_named(tmp_path):
    report = sampled_training(2, 20, on_all(150, "on_log", running=False)).report(tmp_path)
    assert "Most of it goes to on_log (train.py:8): 150 ms, asleep or waiting." in summary(report, RunDir(tmp_path))


def test_a_job_that_became_slower_says_when_by_how_much_and_where(tmp_path):
    [finding] = sampled_training(2, 100, on_all(42, "prune", lambda step: step > 50)).report(tmp_path).findings
    assert (finding.kind, finding.cause, finding.evidence["since_step"]) == ("slowdown", "compute", 51)
    assert "3.0 times slower" in finding.message and finding.evidence["frame"]["function"] == "prune"


def test_a_slowdown_is_not_charged_for_a_straggler_that_began_with_it(tmp_path):
    def both(job, step):
        on_all(21, "prune", lambda step: step > 50)(job, step)
        job.work(1, 42 * (step > 50))

    report = sampled_training(3, 100, both).report(tmp_path)
    costs = {finding.kind: finding.cost_fraction for finding in report.findings}
    whole = 49 * 21 + 50 * 84
    assert costs == pytest.approx({"straggler": 50 * 42 / whole, "slowdown": 50 * 21 / whole}, abs=0.005)


def on_most(ms, when):
    return lambda job, step: [job.code(rank, ms, "prune") for rank in job.ranks[1:] if when(step)]


@pytest.mark.parametrize("size", [3, 4, 9])
@pytest.mark.parametrize(
    ("kind", "ms", "when"), [("slowdown", 42, lambda step: step > 50), ("stall", 300, lambda step: step % 10 == 0)]
)
def test_time_that_most_ranks_lose_is_found_with_those_ranks(tmp_path, size, kind, ms, when):
    report = sampled_training(size, 100, on_most(ms, when)).report(tmp_path)
    [finding] = found(report, kind)
    assert report.verdict_state == "found" and f"on ranks 1-{size - 1}" in finding.message
    assert finding.evidence["frame"]["function"] == "prune"


def test_most_gpus_turning_slow_is_no_all_clear(tmp_path):
    job = gpu_training(3, 70, ms=lambda rank, step: 32 if rank and step >= 30 else 20)
    [finding] = found(job.report(tmp_path), "slowdown")
    assert (finding.evidence["ranks"], finding.evidence["since_step"]) == ([1, 2], 30)


def test_a_stall_after_a_steps_last_exchange_on_the_gpu_is_counted_once(tmp_path):
    [finding] = gpu_training(2, 45, stall("checkpoint")).report(tmp_path).findings
    assert (finding.kind, finding.cause, finding.evidence["stalls"]) == ("stall", "checkpoint", 4)


@pytest.mark.parametrize("train", [sampled_training, gpu_training])
def test_a_rank_that_saves_alone_is_one_cost_with_one_remedy(tmp_path, train):
    report = train(3, 75, lambda job, step: job.code(0, 300 * (step % 10 == 0), "save", phase="checkpoint")).report(
        tmp_path
    )
    stalled, straggler = report.findings
    assert (stalled.kind, stalled.evidence["ranks"], straggler.kind, straggler.rank) == ("stall", [0], "straggler", 0)
    assert straggler.cost_fraction == stalled.cost_fraction and report.verdict.count("%") == 1
    assert summary(report, RunDir(tmp_path)).count("Save less often") == 1


@pytest.mark.parametrize("own_ms", [0.01, 300])
def test_the_pass_that_begins_a_step_is_no_evaluation(tmp_path, own_ms):
    def switch(job, step):
        for rank in job.ranks if step == 2 else ():
            job.code(rank, 0.5, "train", 20)
            start = job.now[rank]
            job.own(rank, own_ms, OWN_TIME)
            job.samples[rank].append(job.samples[rank][0] | {"start_ns": start, "dur_ns": 50 * MS})

    assert not sampled_training(2, 45, between=switch).report(tmp_path).wall_time.evaluation_ns


def without_steps(job):
    job.events = [[event for event in events if event["kind"] == "mpi"] for events in job.events]
    return job


def test_rounds_that_became_slower_are_a_slowdown_where_there_are_no_steps(tmp_path):
    job = without_steps(sampled_training(2, 120, on_all(42, "prune", lambda step: step > 40)))
    [finding] = job.report(tmp_path).findings
    assert "3.0 times slower: 63 ms a round since round 41, against 21 ms" in finding.message
    assert finding.evidence["frame_ns"] == pytest.approx(42 * MS, rel=0.05)


@pytest.mark.parametrize("broadcasts", [30, 300])
def test_the_loop_that_follows_a_burst_of_broadcasts_is_no_slowdown(tmp_path, broadcasts):
    job = Simulated(2)
    for ms in [0.004] * broadcasts + [9] * 60:
        job.everyone(ms)
        job.collective(0.001)
    assert job.report(tmp_path).findings == []


@pytest.mark.parametrize(("running", "kinds"), [(False, ["stall"]), (True, [])])
def test_long_rounds_are_a_stall_unless_they_may_be_the_programs_work(tmp_path, running, kinds):
    extra = on_all(300, "hook", lambda step: step % 10 == 0, running=running)
    report = without_steps(sampled_training(2, 65, extra)).report(tmp_path)
    assert [finding.kind for finding in report.findings] == kinds


def test_rounds_of_unlike_length_are_compared_by_whole_iterations(tmp_path):
    extra = on_all(300, "hook", lambda step: step % 3 == 0 or step > 60, running=False)
    job = sampled_training(2, 90, lambda job, step: (extra(job, step), job.collective()))
    [finding] = without_steps(job).report(tmp_path).findings
    assert (finding.kind, finding.cause) == ("slowdown", "blocked")
    assert finding.cost_fraction == pytest.approx(20 * 300 / (max(job.now) / MS), abs=0.02)


def test_a_stall_shows_among_iterations_of_unlike_rounds(tmp_path):
    job = Simulated(2)
    for iteration in range(1, 101):
        for ms in (1, 8, 2):
            job.everyone(ms)
            job.collective(0.01)
        on_all(900, "dump", lambda step: step % 20 == 10, running=False)(job, iteration)
    [finding] = job.report(tmp_path).findings
    assert (finding.kind, finding.evidence["stalls"], finding.evidence["frame"]["function"]) == ("stall", 5, "dump")


def test_training_lasts_until_the_gpu_has_done_the_last_step(tmp_path):
    job = gpu_training(2, 40)
    for events in job.events:
        for event in events:
            if event["kind"] == "step":
                event["start_ns"], event["dur_ns"] = (event["step"] - 1) * MS, MS
    for exchanges in job.exchanges:
        for step, side in enumerate(exchanges, 1):
            side |= {"enqueue_ns": step * MS - 1, "step": step}
    assert job.report(tmp_path).wall_time.training_ns == 40 * 21 * MS


def test_one_rank_that_became_slower_is_no_slowdown(tmp_path):
    report = sampled_training(2, 100, lambda job, step: job.code(1, 42 * (step > 50), "prune")).report(tmp_path)
    assert [finding.kind for finding in report.findings] == ["straggler"]


def test_input_that_holds_all_ranks_up_comes_before_the_all_clear(tmp_path):
    report = sampled_training(2, 20, on_all(100, "decode", name="load_batch")).report(tmp_path)
    [finding] = found(report, "input_bound")
    assert summary(report, RunDir(tmp_path)).startswith(finding.message) and "decode (train.py:8)" in finding.message


@pytest.mark.parametrize(("phase", "place"), [("evaluation", "between"), ("checkpoint", "extra")])
def test_diff_takes_stalls_for_a_change_and_not_for_noise(tmp_path, phase, place):
    change = compared(tmp_path, sampled_training(2, 45), sampled_training(2, 45, **{place: stall(phase)}))
    assert change.result == "slower" and change.is_slower_by(0.05)
    assert change.stalls.change_ns == pytest.approx(1200 / 44 * MS, rel=0.1) and change.noise_fraction < 0.1
    assert {part.name: part.change_ns for part in change.wall_time}[phase] == pytest.approx(1200 * MS, rel=0.04)
    assert f"in {phase}" in diff_text(change)


def test_diff_names_the_function_that_grew(tmp_path):
    change = compared(tmp_path, sampled_training(2, 30), sampled_training(2, 30, on_all(150, "on_log")))
    assert "most of all in the function on_log (train.py)" in diff_text(change)
    assert abs(change.unexplained_ns) < 5 * MS


def test_diff_says_how_much_it_cannot_explain(tmp_path):
    change = compared(tmp_path, training(2, 30), training(2, 30, lambda job, step: job.everyone(30)))
    assert change.unexplained_ns == 30 * MS and "explains 30.0 ms of it" in diff_text(change)


@pytest.mark.parametrize(("ms", "result"), [(10, "slower"), (0, "unchanged")])
def test_diff_takes_noise_from_rounds_where_there_are_no_steps(tmp_path, ms, result):
    a, b = (training(2, 60, lambda job, step, ms=each: job.everyone(ms), marked=False) for each in (0, ms))
    change = compared(tmp_path, a, b)
    assert (change.basis, change.result) == ("run", result)
