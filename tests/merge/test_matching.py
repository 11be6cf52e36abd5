"""Merged exchanges, against the jobs that their traces were made from."""

import polars as pl
import pytest

from mpiprof.clocks.messages import SIDES_KEY
from mpiprof.merge.merge import merge
from tests.rigs import traces
from tests.rigs.environments import public_traces
from tests.rigs.foreign import EPOCH_NS

MS = 1_000_000
MESSAGE = pl.col("name") == traces.SEND_RECV


@pytest.fixture
def merged(tmp_path):
    def run(job, **options):
        path = job.write(tmp_path / "in", **options) if isinstance(job, traces.GpuJob) else job
        return merge([path], tmp_path / "run").run

    return run


def exchanges(run, *where):
    return run.scan("exchanges").filter(*where or [True]).collect()


def matches(sides):
    return (
        sides.drop_nulls("seq")
        .group_by(SIDES_KEY)
        .agg(
            ranks=pl.col("rank").sort(),
            peers=pl.col("peer").sort_by("rank", descending=True),
            steps=pl.col("step").n_unique(),
            spread_ns=pl.col("end_ns").max() - pl.col("end_ns").min(),
        )
    )


def assert_rightly_paired(sides, count, stride=1):
    """Each message joins neighbouring stages, which name each other, and ends at once on both."""
    pairs = matches(sides)
    assert len(pairs) == count
    assert {second - first for first, second in pairs["ranks"]} == {stride}
    assert pairs["ranks"].to_list() == pairs["peers"].to_list()
    assert pairs["spread_ns"].max() < 50_000


@pytest.mark.parametrize("local_peers", [False, True])
def test_stated_peers_become_ranks_of_the_job(merged, local_peers):
    run = merged(traces.pipeline(replicas=2, steps=2), local_peers=local_peers, skews={3: 250_000})
    sides = exchanges(run, MESSAGE)
    assert_rightly_paired(sides, 2 * 2 * 48, stride=2)
    assert sides.select(pl.col("start_ns") - pl.col("enqueue_ns"), "bytes", "kind").unique().rows() == [
        (5000, 4000, "kernel")
    ]
    assert run.manifest.warnings == []


def test_batch_in_one_kernel_gives_a_side_for_each_message(merged):
    job = traces.GpuJob(2, jitter=0.2)
    for _ in range(10):
        job.work(0, 1000), job.work(1, 3000), job.swap(0, 1), job.end_step()
    sides = exchanges(merged(job, windows={1: slice(2, None)}))
    assert_rightly_paired(sides, 16)
    assert sides.filter(rank=1)["event_id"].value_counts()["count"].to_list() == [2] * 8
    assert sides["fused"].all()


@pytest.mark.parametrize("format", ["nsys", "nvprof"])
@pytest.mark.parametrize("describes", [True, False])
def test_unnamed_peers_are_found_by_their_ends(merged, format, describes):
    sides = exchanges(merged(traces.pipeline(steps=4, jitter=0.05), format=format, describes=describes), MESSAGE)
    assert_rightly_paired(sides, 4 * 48)
    assert set(sides["role"]) == ({"send", "recv"} if describes else {"collective"})


def test_replicas_in_step_leave_unnamed_peers_unmatched_and_counted(merged):
    run = merged(traces.pipeline(replicas=2, steps=2), format="nsys")
    assert exchanges(run, MESSAGE)["seq"].null_count() == 2 * 2 * 96
    assert run.manifest.warning_codes == ["unmatched_messages"]


def test_messages_alone_align_the_clocks(merged):
    run = merged(traces.pipeline(steps=3, jitter=0.2, allreduce=False), skews={2: 700_000, 3: -90_000})
    assert_rightly_paired(exchanges(run), 3 * 48)
    assert all(info.clock.error_ns < MS for info in run.manifest.ranks)


@pytest.mark.parametrize("buffered", [False, True])
def test_windows_that_differ_pair_only_the_messages_that_both_hold(merged, buffered):
    job = traces.pipeline(stages=2, slow=1, steps=6, buffered=buffered)
    run = merged(job, windows={0: slice(0, 5), 1: slice(1, 6)})
    sides = exchanges(run, MESSAGE).drop_nulls("seq").sort("start_ns")
    assert sides.group_by("rank").agg(pl.col("step").unique().sort())["step"].to_list() == [[2, 3, 4, 5]] * 2
    assert matches(sides).select(pl.len(), pl.col("steps").max()).row(0) == (4 * 16, 1)
    assert "unmatched_messages" in run.manifest.warning_codes


def test_real_pipeline_has_every_message_matched(merged):
    pairs = matches(exchanges(merged(public_traces().parent / "cases" / "real" / "pipeline-4x2"), MESSAGE))
    assert pairs["ranks"].to_list() == pairs["peers"].to_list()
    assert (len(pairs), pairs["steps"].max()) == (384, 1)


@pytest.mark.parametrize(
    ("job", "skews"),
    [({}, {}), ({"nccl": False}, {}), ({"nccl": False, "slow": None, "jitter": 0.3}, {1: 3_000_000, 2: 800})],
)
def test_kernel_of_any_name_that_ends_together_is_a_collective(merged, job, skews):
    run = merged(traces.tensor_parallel(kernel="fused_k", steps=4, **job), skews=skews)
    found = matches(exchanges(run, pl.col("name") == "fused_k"))
    assert found["ranks"].to_list() == [[0, 1, 2, 3]] * 40 and found["spread_ns"].max() < 50_000
    kernels = run.scan("events").filter(pl.col("name").is_in(["gemm", "fused_k"])).collect()
    assert set(kernels.select("name", "operation").rows()) == {("gemm", None), ("fused_k", "collective")}


@pytest.mark.parametrize("jitter", [0, 0.5])
def test_kernels_that_compute_stay_compute_whatever_their_names(merged, jitter):
    job = traces.GpuJob(3, jitter=jitter)
    for _ in range(30):
        for rank in job.ranks:
            job.work(rank, 1000 + 500 * rank), job.work(rank, 300, "reduce_kernel"), job.work(rank, 20, "all_reduce")
        job.collective()
    assert set(exchanges(merged(job))["name"]) == {traces.ALLREDUCE}


@pytest.mark.parametrize("format", traces.FORMATS)
def test_later_window_of_an_even_job_is_paired_by_the_wall_clock_and_its_steps_follow(merged, format):
    run = merged(traces.data_parallel(), format=format, windows={0: slice(0, 12), 1: slice(3, 15)}, skews={1: 900})
    pairs = matches(exchanges(run))
    assert (len(pairs), pairs["steps"].max()) == (9, 1)
    steps = run.scan("events", [1]).filter(kind="step").collect()
    assert steps.select("name", "step").rows() == [(f"step {n}", n) for n in range(4, 16)]


def test_windows_of_one_host_that_never_overlap_are_not_paired(merged):
    run = merged(traces.data_parallel(), windows={0: slice(0, 8), 1: slice(10, 18)}, host="node")
    assert exchanges(run)["seq"].null_count() == 16
    assert run.manifest.warning_codes == ["unmatched_collectives"]


@pytest.mark.parametrize("rounds", [1, 4])
def test_wait_for_a_capture_to_begin_is_left_unmatched(merged, rounds):
    run = merged(traces.late_capture(rounds))
    assert exchanges(run)["seq"].is_null().to_list() == [True, *[False] * (rounds - 1)] * 2
    assert run.manifest.warning_codes[0] == "late_capture" and "rank 1 began 150 ms" in run.manifest.warnings[0]


def blocked_ms(run, rank):
    sides = exchanges(run, pl.col("rank") == rank)
    return set(((sides["end_ns"] - sides["wait_start_ns"]) / MS).round())


@pytest.mark.parametrize(("hosts", "bound_ns"), [(("a", "a"), 0), (("a", "b"), 5 * MS), ((None, None), 5 * MS)])
def test_clock_bound_does_not_swallow_a_late_hosts_delay(merged, tmp_path, hosts, bound_ns):
    run = merged(traces.host_collectives(tmp_path / "in", hosts=hosts))
    assert run.manifest.ranks[1].clock.error_ns <= bound_ns
    assert (blocked_ms(run, 0), blocked_ms(run, 1)) == ({152}, {2})
    assert run.manifest.origin_unix_ns == EPOCH_NS + 10**9


def test_hosts_of_one_name_whose_clocks_differ_are_still_aligned(merged, tmp_path):
    run = merged(traces.host_collectives(tmp_path / "in", skew_us=25_000))
    assert matches(exchanges(run))["spread_ns"].to_list() == [0] * 12
    assert run.manifest.ranks[1].clock.method == "collectives"


def test_script_that_works_beside_its_collective_blocks_only_afterwards(merged, tmp_path):
    run = merged(traces.host_collectives(tmp_path / "in", overlap_us=100_000))
    assert (blocked_ms(run, 0), blocked_ms(run, 1)) == ({52}, {None})


def test_horovods_ranks_wait_from_their_last_tensor(merged, tmp_path):
    run = merged(traces.horovod_timeline(tmp_path / "t.json", tensors=3, cached_from=20))
    sides = exchanges(run)
    assert matches(sides)["ranks"].to_list() == [[0, 1, 2, 3]] * 60
    lag = sides.drop_nulls("seq").with_columns(ms=(pl.col("start_ns") - pl.col("start_ns").min().over(SIDES_KEY)) // MS)
    assert set(lag.select("rank", "ms", "comm_size", "bytes").rows()) == {(r, 50 * (r == 3), 4, 4000) for r in range(4)}
    assert (blocked_ms(run, 1), blocked_ms(run, 3)) == ({42, 47, 52}, {None, 2})
    assert sides.filter(pl.col("seq").is_null())["rank"].to_list() == [0] * 30
    assert run.manifest.warning_codes == ["unmatched_collectives"]


@pytest.mark.parametrize(
    ("names", "ranks"),
    [
        (["DP rank 0", "DP rank 1", "DP rank 3"], [0, 1, 3]),
        (["rank1 CPU", "rank1 GPU", "rank0 CPU"], [0, 1]),
        ([f"PP rank {n // 2}, DP rank {n % 2}" for n in range(4)], [0, 1, 2, 3]),
    ],
)
def test_one_json_splits_into_the_ranks_that_it_names(merged, tmp_path, names, ranks):
    run = merged(traces.joined_json(tmp_path / "all.json", names))
    assert run.ranks == ranks
    assert len(run.scan("events").collect()) == 20 * len(names)


def test_one_json_with_unnamed_processes_that_do_alike_draws_a_warning(merged, tmp_path):
    (info,) = merged(traces.joined_json(tmp_path / "all.json", ["python"] * 3)).manifest.ranks
    assert "several_processes" in info.warning_codes
