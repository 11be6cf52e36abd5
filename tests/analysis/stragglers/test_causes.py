import pytest

from mpiprof.trace import counter_names as counters
from mpiprof.trace.tables import GARBAGE_COLLECTION, INPUT, OWN_DOMAIN, TRACER_WINDOW
from tests.analysis.simulated import MS, found, gpu_training, training


def verdict(job, directory):
    [finding] = found(job.report(directory))
    assert finding.rank == 1
    return finding.cause, finding.evidence["range"]


def late_by_ten(name=None, **columns):
    return training(3, 40, lambda job, step: job.work(1, 10, name, **columns))


def with_counters(job, late, others):
    for rank in job.ranks:
        for name, value in (late if rank == 1 else others).items():
            job.counter(rank, name, value)
    return job


@pytest.mark.parametrize(
    ("name", "columns", "cause"),
    [
        (GARBAGE_COLLECTION, {"domain": OWN_DOMAIN}, "gc"),
        (INPUT, {"domain": OWN_DOMAIN}, "input"),
        ("load_data", {}, "input"),
        ("IteratorGetNext", {"kind": "op"}, "input"),
        ("save_checkpoint", {}, "io"),
        ("forward", {}, "compute"),
        ("aten::mm", {"kind": "op"}, "compute"),
        ("<b>phase 2</b>", {}, "unknown"),
    ],
)
def test_the_range_that_holds_the_delay_is_named_and_says_what_it_can(tmp_path, name, columns, cause):
    assert verdict(late_by_ten(name, **columns), tmp_path) == (cause, name)


SPINNING = {counters.CPU: 1.0, counters.CPU_WAIT: 0.0}


@pytest.mark.parametrize(
    ("late", "others", "cause"),
    [
        (SPINNING, SPINNING, "compute"),
        (SPINNING, {counters.CPU: 0.5}, "compute"),
        ({counters.CPU: 0.52}, SPINNING, "unknown"),
        ({counters.CPU: 0.5, counters.CPU_WAIT: 0.5}, SPINNING, "cpu_contention"),
        (SPINNING | {counters.WRITTEN: 2e8}, SPINNING | {counters.WRITTEN: 1e3}, "io"),
        ({counters.CPU: 0.52, counters.IO_WAIT: 0.4}, SPINNING, "io"),
        (SPINNING | {counters.WRITTEN: 2e4}, SPINNING, "compute"),
        (SPINNING | {counters.GPU_THROTTLE: 0x40}, SPINNING | {counters.GPU_THROTTLE: 0}, "gpu_throttle"),
        (SPINNING | {counters.GPU_THROTTLE: 0x04}, SPINNING | {counters.GPU_THROTTLE: 0x04}, "compute"),
    ],
)
def test_without_ranges_the_counters_give_the_cause(tmp_path, late, others, cause):
    assert verdict(with_counters(late_by_ten(), late, others), tmp_path) == (cause, None)


def test_the_innermost_range_is_named_and_not_one_that_also_holds_the_allreduce(tmp_path):
    job = late_by_ten("decode")
    for rank in job.ranks:
        for step in [event for event in job.events[rank] if event["kind"] == "step"]:
            job.event(rank, "nvtx", "iteration", step["start_ns"], step["start_ns"] + step["dur_ns"])
    [finding] = found(job.report(tmp_path))
    assert (finding.evidence["range"], finding.evidence["range_ns"]) == ("decode", 10 * MS)
    assert "The cause is not known, but decode takes 10 ms there and none elsewhere." in finding.message


def test_a_range_round_the_whole_step_is_not_named_as_the_place(tmp_path):
    job = late_by_ten()
    for events in job.events:
        events += [event | {"kind": "op", "name": "train"} for event in events if event["kind"] == "step"]
    assert verdict(job, tmp_path) == ("unknown", None)


def test_ops_seen_only_in_the_tracers_window_explain_the_whole_run(tmp_path):
    def extra(job, step):
        for rank in job.ranks:
            job.work(rank, 33 if rank == 1 else 2, "IteratorGetNext" if 5 <= step < 10 else None, "op")

    job = training(3, 40, extra)
    for rank in job.ranks:
        job.event(rank, "nvtx", TRACER_WINDOW, 4 * 44 * MS, 9 * 44 * MS, domain=OWN_DOMAIN)
    report = job.report(tmp_path)
    assert report.verdict.endswith("The time goes to input: IteratorGetNext takes 33 ms there and 2 ms elsewhere.")
    assert (report.ranks[1].breakdown.steps, report.ranks[1].breakdown.input_ns) == (5, 5 * 33 * MS)


def test_a_gpu_in_thermal_slowdown_is_told_from_peers_at_their_power_cap(tmp_path):
    job = with_counters(late_by_ten(), {counters.GPU_THROTTLE: 0x20}, {counters.GPU_THROTTLE: 0x04})
    assert verdict(job, tmp_path) == ("gpu_throttle", None)


@pytest.mark.parametrize(("cpu", "storage"), [(1.0, False), (0.52, True)])
def test_a_rank_that_computes_while_it_loads_gets_no_advice_about_storage(tmp_path, cpu, storage):
    job = with_counters(late_by_ten(INPUT, domain=OWN_DOMAIN), {counters.CPU: cpu}, SPINNING)
    [finding] = found(job.report(tmp_path))
    assert (finding.cause, "storage" in finding.remedy) == ("input", storage)


@pytest.mark.parametrize(
    ("counted", "cause", "saved_ms"),
    [({counters.CPU: 0.5, counters.CPU_WAIT: 0.5}, "cpu_contention", 10 + 5), (SPINNING, "compute", 10)],
)
def test_a_rank_that_queues_for_its_cores_is_slow_in_its_transfers_too(tmp_path, counted, cause, saved_ms):
    job = training(3, 40, lambda job, step: job.work(1, 10), meet=lambda job: job.collective(10))
    [finding] = found(with_counters(job, counted, SPINNING).report(tmp_path))
    assert (finding.cause, finding.cost_fraction) == (cause, pytest.approx(saved_ms / 30, abs=0.005))


def test_a_rank_that_begins_to_queue_is_charged_for_the_peers_that_it_slows(tmp_path):
    def starved(job, step):
        for rank in job.ranks if step > 40 else ():
            job.work(rank, 20 if rank == 1 else 5)

    job = with_counters(training(3, 80, starved), {}, SPINNING)
    job.counter(1, counters.CPU, lambda time: 1 / 3 if time > 440 * MS else 1.0)
    job.counter(1, counters.CPU_WAIT, lambda time: 2 / 3 if time > 440 * MS else 0.0)
    report = job.report(tmp_path)
    [finding] = found(report)
    assert (finding.cause, found(report, "slowdown")) == ("cpu_contention", [])
    assert finding.cost_fraction == pytest.approx(40 * 20 / (39 * 11 + 40 * 31), abs=0.005)


@pytest.mark.parametrize(("host_ms", "gpu_ms", "cause"), [(30, 0, "gc"), (0, 30, "compute")])
def test_a_delay_that_goes_round_is_the_hosts_if_all_gpus_idle_in_turn(tmp_path, host_ms, gpu_ms, cause):
    job = gpu_training(
        4,
        81,
        after=lambda job, step: job.own(step % 4, host_ms, GARBAGE_COLLECTION),
        ms=lambda rank, step: 20 + gpu_ms * (rank == step % 4),
    )
    for rank in job.ranks:
        job.counter(rank, counters.GPU_USE, 100 * (1 - host_ms / 4 / 51))
    [finding] = found(job.report(tmp_path, lambda rank: {"gpu": f"GPU-{rank}"}))
    assert (finding.evidence["pattern"], finding.cause) == ("rotating", cause)
