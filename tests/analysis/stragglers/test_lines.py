"""The line that a finding names, in jobs whose every sample is known."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpiprof.trace import counter_names as counters
from tests.analysis.simulated import MS, found, gpu_training, on_all, sampled_training

SCRUB = {"function": "scrub_pii", "file": "/src/train.py", "line": 8}


def straggler(directory, extra, steps=40):
    [finding] = found(sampled_training(3, steps, extra).report(directory))
    return finding


@settings(max_examples=8)
@given(st.integers(0, 2), st.floats(4, 60), st.integers(1, 20), st.booleans())
def test_the_planted_line_is_named_with_its_time(tmp_path_factory, rank, ms, first, running):
    def extra(job, step):
        job.code(rank, ms * (step >= first), "scrub_pii", running=running)

    finding = straggler(tmp_path_factory.mktemp("run"), extra)
    assert (finding.rank, finding.cause) == (rank, "compute" if running else "blocked")
    assert finding.evidence["frame"] == SCRUB and "scrub_pii (train.py:8)" in finding.message
    assert finding.evidence["frame_ns"] == pytest.approx(ms * MS, rel=0.15)


def test_a_delay_that_no_one_line_has_most_of_gets_none(tmp_path):
    def extra(job, step):
        for function in "abc":
            job.code(1, 6, function)

    assert straggler(tmp_path, extra).evidence.get("frame") is None


def test_a_function_is_named_when_its_lines_share_the_delay(tmp_path):
    def extra(job, step):
        for line in (8, 9, 10):
            job.code(1, 6, "scrub_pii", line)

    assert straggler(tmp_path, extra).evidence["frame"]["function"] == "scrub_pii"


def test_a_longer_line_that_all_ranks_run_is_not_named(tmp_path):
    def extra(job, step):
        on_all(50, "augment")(job, step)
        job.code(1, 20, "scrub_pii")

    assert straggler(tmp_path, extra).evidence["frame"] == SCRUB


def test_a_loop_that_waits_for_its_worker_gives_the_workers_line(tmp_path):
    def extra(job, step):
        start = job.now[1]
        job.code(1, 20, "train", 19, "load_batch", below="poll", running=False)
        job.sampled(1, start, "scrub_pii", role="worker", thread=2)

    finding = straggler(tmp_path, extra)
    assert (finding.cause, finding.evidence["frame"]) == ("input", SCRUB)
    assert "in a DataLoader worker" in finding.message and "storage" not in finding.remedy


def test_a_busy_thread_that_the_loop_does_not_wait_for_is_not_named(tmp_path):
    def extra(job, step):
        start = job.now[1]
        job.code(1, 20, "scrub_pii")
        job.sampled(1, start - 20 * MS, "upload", role="thread", thread=2)

    assert straggler(tmp_path, extra).evidence["frame"] == SCRUB


def test_whoever_has_marked_a_range_is_not_told_to_mark_one(tmp_path):
    finding = straggler(tmp_path, lambda job, step: job.work(1, 20, "report_metrics"))
    assert finding.evidence["range"] == "report_metrics" and "mark" not in finding.remedy.lower()


def test_a_regular_delay_has_its_interval_and_its_count(tmp_path):
    finding = straggler(tmp_path, lambda job, step: job.code(2, 140 * (step % 37 == 0), "scrub_pii"), steps=400)
    assert "every 37th step, 10 times" in finding.message and finding.evidence["frame"] == SCRUB


def test_a_host_that_delays_its_gpus_next_step_has_its_line(tmp_path):
    job = gpu_training(3, 70, lambda job, step: job.code(1, 150 * (step % 10 == 0), "scrub_pii", running=False))
    [finding] = found(job.report(tmp_path))
    assert (finding.rank, finding.cause, finding.evidence["frame"]) == (1, "blocked", SCRUB)


def test_a_gpu_that_is_given_work_of_its_own_is_not_called_slow(tmp_path):
    job = gpu_training(3, 70, lambda job, step: job.code(1, 180 * (step % 10 == 0), "scrub_pii", below="item"))
    for rank in job.ranks:
        job.counter(rank, counters.GPU_USE, 100)
    [finding] = found(job.report(tmp_path, lambda rank: {"gpu": f"GPU-{rank}"}))
    assert (finding.rank, finding.cause, finding.evidence["frame"]) == (1, "compute", SCRUB)


@pytest.mark.parametrize("first", [1, 30])
def test_the_line_where_a_rank_that_logs_waits_for_its_slow_gpu_is_not_named(tmp_path, first):
    job = gpu_training(3, 70, ms=lambda rank, step: 60 if rank == 1 and step >= first else 20)
    job.samples[1] = [sample | SCRUB | {"stack": "scrub_pii\t/src/train.py\t8"} for sample in job.samples[1]]
    [finding] = found(job.report(tmp_path))
    assert (finding.rank, finding.evidence.get("frame")) == (1, None)


def test_collectives_are_totalled_by_the_line_that_calls_them(tmp_path):
    [site] = sampled_training(2, 40, lambda job, step: job.work(1, 10)).report(tmp_path).call_sites
    assert (site.name, site.function, site.line, site.total_ns) == ("MPI_Allreduce", "average", 30, 40 * 12 * MS)


@pytest.mark.parametrize(("phase", "cause"), [("input", "input"), (None, "blocked")])
def test_a_loop_that_waits_for_the_thread_that_makes_its_batch_waits_for_input(tmp_path, phase, cause):
    def extra(job, step):
        start = job.now[1]
        job.code(1, 30, "train", 20, below="quick_execute", running=False)
        job.sampled(1, start, "scrub_pii", thread=2, role="thread", running=False, phase=phase)

    finding = straggler(tmp_path, extra)
    assert (finding.cause, finding.evidence["frame"]) == (cause, SCRUB)


def test_the_line_that_leaves_the_gpu_idle_comes_before_the_one_that_waits_for_it(tmp_path):
    def log(job, step):
        job.samples = [[sample for sample in samples if sample["function"] != "train"] for samples in job.samples]
        job.sampled(1, job.now[1] - 50 * MS, "read_loss", running=False)
        job.code(1, 25, "push_metrics", running=False)

    job = gpu_training(2, 60, log, ms=lambda rank, step: 50)
    for rank in job.ranks:
        job.code(rank, 10, "finish")
    [finding] = found(job.report(tmp_path))
    assert finding.evidence["frame"]["function"] == "push_metrics"
