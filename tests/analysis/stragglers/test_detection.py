import numpy as np
import pytest

from mpiprof.rundir.manifest import Clock
from mpiprof.trace import counter_names
from mpiprof.trace.tables import GARBAGE_COLLECTION, OWN_DOMAIN, OWN_TIME, TRACER_WINDOW
from tests.analysis.simulated import MS, Simulated, found, training


def test_a_rank_that_sleeps_before_each_allreduce_is_named_with_its_delay(tmp_path):
    report = training(4, 20, lambda job, step: job.work(2, 30)).report(tmp_path)
    [finding] = found(report)
    assert (finding.rank, finding.cause, finding.cost_fraction) == (2, "unknown", round(30 / 41, 4))
    assert finding.evidence["delay_ns"] == 30 * MS
    assert (finding.evidence["pattern"], finding.evidence["steps"]) == ("steady", [(2, 20)])
    assert report.verdict.startswith("rank 2 (node) holds up the other 3 ranks by 30 ms a step, 73% of step time.")
    assert [rank.caused_wait_ns for rank in report.ranks] == [0, 0, 19 * 30 * MS, 0]


def test_a_job_of_equal_ranks_names_nobody(tmp_path):
    report = training(4, 20).report(tmp_path)
    assert (report.findings, report.verdict) == ([], "No rank holds the others up.")


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("stay", [1, 6])
def test_a_sleeper_that_moves_from_rank_to_rank_is_said_to_rotate(tmp_path, size, stay):
    report = training(size, 25, lambda job, step: job.work((step - 2) // stay % size, 30)).report(tmp_path)
    [finding] = found(report)
    assert (finding.rank, finding.evidence["pattern"], finding.evidence["delay_ns"]) == (None, "rotating", 30 * MS)
    assert finding.evidence["ranks"] == list(range(size))
    assert finding.cost_fraction == round(30 / 41, 4)
    assert "rotates" in finding.message


@pytest.mark.parametrize("size", [2, 4])
def test_an_occasional_delay_lists_its_steps(tmp_path, size):
    report = training(size, 21, lambda job, step: job.work(1, 50 * (step % 5 == 0), "report")).report(tmp_path)
    [finding] = found(report)
    assert (finding.rank, finding.evidence["pattern"], finding.evidence["range"]) == (1, "occasional", "report")
    assert finding.evidence["steps"] == [(5, 5), (10, 10), (15, 15), (20, 20)]
    assert finding.cost_fraction == round(200 / (200 + 20 * 11), 4)


def test_one_hiccup_is_no_straggler_but_one_long_stall_is(tmp_path):
    def stalled(ms):
        return training(4, 20, lambda job, step: job.work(1, ms * (step == 9))).report(tmp_path / str(ms))

    assert found(stalled(80)) == []
    assert [(finding.rank, finding.evidence["steps"]) for finding in found(stalled(2000))] == [(1, [(9, 9)])]


def test_two_stragglers_are_both_reported_largest_first(tmp_path):
    def extra(job, step):
        job.work(1, 20, "load_batch")
        job.work(3, 30, "backward")

    first, second = found(training(4, 12, extra).report(tmp_path))
    assert (first.rank, first.cause, first.cost_fraction) == (3, "compute", round(30 / 41, 4))
    assert (second.rank, second.cause, second.cost_fraction) == (1, "input", round(20 / 41, 4))
    assert [finding.evidence["cost_fraction_if_fixed_alone"] for finding in (first, second)] == [round(10 / 41, 4), 0]


def test_a_steady_straggler_does_not_hide_an_occasional_one(tmp_path):
    def extra(job, step):
        job.work(0, 5)
        job.work(2, 60 * (step % 4 == 0))

    findings = found(training(4, 21, extra).report(tmp_path))
    assert [(finding.rank, finding.evidence["pattern"]) for finding in findings] == [(2, "occasional"), (0, "steady")]


@pytest.mark.parametrize(
    ("later", "expected"), [("load_batch", [("input", 21), ("compute", 1)]), ("forward", [("compute", 1)])]
)
def test_a_slow_rank_that_becomes_slower_has_a_finding_for_each_cause(tmp_path, later, expected):
    def extra(job, step):
        job.work(1, 3, "forward")
        job.work(1, 8 * (step > 20), later)

    findings = found(training(2, 41, extra).report(tmp_path))
    assert [(finding.cause, finding.evidence["since_step"]) for finding in findings] == expected
    assert findings[0].evidence["delay_ns"] == pytest.approx((8 if later == "load_batch" else 7.2) * MS)


def test_a_slight_delay_on_one_rank_and_then_a_large_one_on_the_other_is_no_rotation(tmp_path):
    job = training(2, 101, lambda job, step: job.work(0, 1) if step <= 85 else job.work(1, 12))
    assert found(job.report(tmp_path))[0].rank == 1


def test_a_host_whose_ranks_are_all_slow_is_named_in_their_place(tmp_path):
    job = training(4, 12, lambda job, step: [job.work(rank, 8) for rank in (2, 3)])
    [finding] = found(job.report(tmp_path, lambda rank: {"host": f"h{rank // 2}"}))
    assert (finding.rank, finding.evidence["host"], finding.evidence["ranks"]) == (None, "h1", [2, 3])
    assert finding.message.startswith("host h1 (ranks 2-3) holds up the other 2 ranks by 8 ms a step")


@pytest.mark.parametrize("marked", [True, False])
def test_ranks_that_only_pass_a_delay_round_a_ring_are_not_blamed(tmp_path, marked):
    report = training(6, 60, lambda job, step: job.work(2, 30), Simulated.ring, marked).report(tmp_path)
    [finding] = found(report)
    assert finding.rank == 2
    assert finding.cost_fraction == pytest.approx(30 / 41, abs=0.03)
    caused = [rank.caused_wait_ns for rank in report.ranks]
    assert caused[2] >= 0.97 * sum(caused) > 0


def test_an_occasional_delay_is_followed_back_round_a_ring(tmp_path):
    report = training(5, 41, lambda job, step: job.work(3, 50 * (step % 10 == 5)), Simulated.ring).report(tmp_path)
    assert [finding.rank for finding in found(report)] == [3]
    assert [rank.caused_wait_ns for rank in report.ranks] == [0, 0, 0, 4 * 50 * MS, 0]


@pytest.mark.parametrize(("extra_ms", "blamed"), [(0, []), (15, [1])])
def test_a_pipeline_blames_only_a_stage_that_is_slower_than_the_rest(tmp_path, extra_ms, blamed):
    job = Simulated(4)
    for _ in range(12):
        with job.step():
            for rank in job.ranks:
                if rank:
                    job.receive(rank, rank - 1)
                job.work(rank, 10 + extra_ms * (rank == 1))
                if rank < 3:
                    job.send(rank, rank + 1)
            job.collective()
    findings = found(job.report(tmp_path))
    assert [(finding.rank, finding.cost_fraction) for finding in findings] == [(r, round(15 / 59, 4)) for r in blamed]


def test_a_delay_is_followed_back_through_sub_communicators(tmp_path):
    def in_a_grid(job):
        for comm, ranks in {"row 0": [0, 1], "row 1": [2, 3], "column 0": [0, 2], "column 1": [1, 3]}.items():
            job.collective(ranks=ranks, comm=comm)

    report = training(4, 11, lambda job, step: job.work(3, 20), in_a_grid).report(tmp_path)
    assert [finding.rank for finding in found(report)] == [3]
    assert [rank.caused_wait_ns for rank in report.ranks] == [0, 0, 0, 10 * 20 * MS]


def test_a_run_with_no_steps_and_no_ranges_still_names_its_straggler(tmp_path):
    def meet(job):
        job.collective()
        job.everyone(10)
        job.collective()

    report = training(3, 40, lambda job, step: job.work(0, 3), meet, marked=False).report(tmp_path)
    [finding] = found(report)
    assert (report.basis, finding.rank, finding.evidence["pattern"]) == ("run", 0, "steady")
    assert finding.cost_fraction == pytest.approx(3 / 25, abs=0.005)


def test_a_delay_between_steps_counts(tmp_path):
    job = Simulated(2)
    for _ in range(12):
        job.work(1, 9, "next_batch")
        with job.step():
            job.everyone(10)
            job.collective()
    [finding] = found(job.report(tmp_path))
    assert (finding.rank, finding.cause) == (1, "input")
    assert finding.cost_fraction == pytest.approx(9 / 20, abs=0.05)


def test_a_rank_that_talks_to_nobody_holds_nobody_up(tmp_path):
    def without_the_last(job):
        job.collective(ms=8, ranks=[0, 1, 2], comm="workers")
        job.work(3, 8)

    assert found(training(4, 12, meet=without_the_last).report(tmp_path)) == []


def test_warm_up_on_one_rank_stays_out_of_the_verdict(tmp_path):
    report = training(4, 20, lambda job, step: job.work(1, 900 * (step <= 3))).report(tmp_path)
    assert (found(report), report.measured_steps) == ([], [(4, 20)])


def test_a_rank_that_spends_five_seconds_saving_its_trace_is_not_a_straggler(tmp_path):
    report = training(4, 20, lambda job, step: step == 10 and job.own(1, 5000, OWN_TIME)).report(tmp_path)
    assert report.findings == []
    assert [rank.profiler_ns for rank in report.ranks] == [0, 5000 * MS, 0, 0]
    assert (report.measured_steps, report.step_time.max_ns) == ([(2, 9), (12, 20)], 11 * MS)


def test_a_rank_that_alone_runs_the_tracer_is_not_a_straggler(tmp_path):
    job = training(4, 20, lambda job, step: job.work(0, 10 * (5 <= step <= 14)))
    job.event(0, "nvtx", TRACER_WINDOW, 44 * MS, 254 * MS, domain=OWN_DOMAIN)
    assert found(job.report(tmp_path)) == []


def test_durations_name_a_delay_that_is_below_the_clocks_error(tmp_path):
    job = training(4, 20, lambda job, step: job.work(2, 3))
    [finding] = found(job.report(tmp_path, lambda rank: {"clock": Clock("wall", 4 * MS)}))
    assert (finding.rank, finding.cost_fraction) == (2, round(3 / 14, 4))


def test_events_that_one_rank_dropped_do_not_make_it_a_straggler(tmp_path):
    job = training(3, 200, lambda job, step: job.collective(ms=9), marked=False)
    for table in (job.events, job.exchanges):
        table[1] = [row for row in table[1] if not 500 * MS < row["start_ns"] < 3000 * MS]
    report = job.report(tmp_path, lambda rank: {"losses": {"dropped_over_size_limit": 250} if rank == 1 else {}})
    assert found(report) == []
    assert report.matching.unmatched_collectives == 2 * 250


@pytest.mark.parametrize("seed", range(6))
def test_noise_names_nobody_and_hides_no_straggler_of_a_tenth(tmp_path, seed):
    def noisy(extra_ms):
        random = np.random.default_rng(seed)

        def extra(job, step):
            job.work(1, extra_ms)
            for rank in job.ranks:
                job.work(rank, random.exponential(0.5) + 12 * random.random() * (random.random() < 0.02))

        return found(training(2 + seed, 60, extra).report(tmp_path / str(extra_ms)))

    assert noisy(0) == []
    assert [finding.rank for finding in noisy(1.5)] == [1]


def test_collections_that_strike_each_rank_in_turn_rotate_with_their_cause(tmp_path):
    job = training(4, 41, lambda job, step: step % 5 == 0 and job.own(step // 5 % 4, 40, GARBAGE_COLLECTION))
    [finding] = found(job.report(tmp_path))
    assert (finding.evidence["pattern"], finding.cause) == ("rotating", "gc")


def test_a_rank_that_merely_shares_its_core_with_more_ranks_is_not_named(tmp_path):
    job = training(4, 40, lambda job, step: job.work(3, 5))
    for rank in job.ranks:
        job.counter(rank, counter_names.CPU, 0.33 if rank == 3 else 0.5)
        job.counter(rank, counter_names.CPU_WAIT, 0.67 if rank == 3 else 0.5)
    assert found(job.report(tmp_path)) == []


def test_what_a_tracer_adds_to_every_rank_does_not_dilute_a_stragglers_cost(tmp_path):
    def extra(job, step):
        job.everyone(20 * (6 <= step <= 15))
        job.work(1, 9)

    job = training(2, 30, extra)
    for rank in job.ranks:
        job.event(rank, "nvtx", TRACER_WINDOW, 100 * MS, 500 * MS, domain=OWN_DOMAIN)
    assert [(finding.rank, finding.cost_fraction) for finding in found(job.report(tmp_path))] == [(1, 0.45)]


@pytest.mark.parametrize(("late_steps", "blamed"), [(range(4, 41, 4), [1]), (range(10, 20), [])])
def test_on_a_crowded_host_a_delay_that_keeps_returning_is_named_and_one_bad_spell_is_not(tmp_path, late_steps, blamed):
    job = training(4, 40, lambda job, step: job.work(1, 8 * (step in late_steps)))
    for rank in job.ranks:
        job.counter(rank, counter_names.CPU, 0.5)
        job.counter(rank, counter_names.CPU_WAIT, 0.5)
    assert [finding.rank for finding in found(job.report(tmp_path))] == blamed


@pytest.mark.parametrize(("function", "blamed"), [("write_log", [1]), ("forward", [])])
def test_on_a_crowded_host_one_bad_spell_is_named_if_only_that_rank_runs_its_code(tmp_path, function, blamed):
    def extra(job, step):
        for rank in job.ranks:
            job.code(rank, 4, "forward")
        job.code(1, 12 * (10 <= step < 20), function)

    job = training(4, 40, extra)
    for rank in job.ranks:
        job.counter(rank, counter_names.CPU, 0.5)
        job.counter(rank, counter_names.CPU_WAIT, 0.5)
    assert [finding.rank for finding in found(job.report(tmp_path))] == blamed


@pytest.mark.parametrize(("stalled", "blamed"), [(0.0, [2]), (0.5, [])])
def test_a_rank_that_queues_for_its_core_must_be_slower_even_at_its_best(tmp_path, stalled, blamed):
    job = training(3, 40, lambda job, step: job.work(2, 4 * (step % 5 > 0)))
    for rank in job.ranks:
        job.counter(rank, counter_names.CPU, 1 - stalled)
        job.counter(rank, counter_names.CPU_WAIT, stalled)
    assert [finding.rank for finding in found(job.report(tmp_path))] == blamed


@pytest.mark.parametrize(("less_compute_ms", "blamed"), [(0, [(1, "input")]), (3, [])])
def test_slow_input_shows_through_noise_unless_the_rank_makes_it_up(tmp_path, less_compute_ms, blamed):
    def extra(job, step):
        job.work(1, 3, "load_batch")
        job.work(0, less_compute_ms)
        job.work(step % 2, 4)

    findings = found(training(2, 41, extra).report(tmp_path))
    assert [(finding.rank, finding.cause) for finding in findings if finding.rank is not None] == blamed


@pytest.mark.parametrize(("goes_on", "blamed"), [(True, [(1, "input", 3 * MS)]), (False, [])])
def test_slow_input_that_only_the_tracers_window_shows_counts_if_the_rank_stays_slow(tmp_path, goes_on, blamed):
    def extra(job, step):
        traced = 5 <= step < 13
        job.work(1, 3 * (traced or goes_on), "IteratorGetNext" if traced else None, "op")
        job.work(step % 2, 4)

    job = training(2, 41, extra)
    for rank in job.ranks:
        starts = {event["step"]: event["start_ns"] for event in job.events[rank] if event["kind"] == "step"}
        job.event(rank, "nvtx", TRACER_WINDOW, starts[5], starts[13], domain=OWN_DOMAIN)
    findings = [finding for finding in found(job.report(tmp_path)) if finding.rank is not None]
    assert [(finding.rank, finding.cause, finding.evidence["delay_ns"]) for finding in findings] == blamed
