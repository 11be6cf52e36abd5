"""GPUs that compute while they wait, with kernels to show it only in the tracer's window."""

import pytest

from mpiprof.analysis.model.job import read_job
from mpiprof.trace.store import open_run
from mpiprof.trace.tables import OWN_DOMAIN, OWN_TIME
from tests.analysis import step_graphs
from tests.analysis.simulated import MS, Simulated, found
from tests.analysis.step_graphs import Plan, Played, saving_between

STEPS, WINDOW = 80, range(3, 13)


class Uneven(Played):
    """`factor(rank, step)` is how much longer a GPU takes."""

    def __init__(self, factor):
        self.factor = factor
        super().__init__(Plan(replicas=3, on_gpu=True))

    def _compute(self, rank, ms):
        ms *= self.factor(rank, self.steps) * (1 + self.plan.noise * self.random.normal())
        self.work(rank, ms, "gemm" if self.steps in WINDOW else None, kind="kernel")


@pytest.mark.parametrize(
    ("factor", "pattern", "ranks"),
    [
        pytest.param(lambda rank, step: 1 + step / 60 * (rank == 1), "steady", [1], id="ever slower"),
        pytest.param(lambda rank, step: 1 + (step // 8 % 2) * (rank == 1), "occasional", [1], id="on and off"),
        pytest.param(lambda rank, step: 1.7 if rank == step // 27 else 1, "rotating", [0, 1, 2], id="each in turn"),
        pytest.param(
            lambda rank, step: 1.8 if rank == 1 and step >= 30 else 1.2 if rank == 2 and 14 <= step < 30 else 1,
            "steady",
            [1],
            id="after another's small delay",
        ),
    ],
)
def test_a_delay_that_changes_has_its_pattern_and_its_true_saving(tmp_path, monkeypatch, factor, pattern, ranks):
    monkeypatch.setattr(step_graphs, "STEPS", STEPS)
    job, cured = Uneven(factor), Uneven(lambda rank, step: 1 if rank in ranks else factor(rank, step))
    [finding] = found(job.report(tmp_path))
    assert (finding.evidence["pattern"], finding.evidence["ranks"]) == (pattern, ranks)
    assert finding.cost_fraction == pytest.approx(saving_between(job, cured), abs=0.035)


@pytest.mark.parametrize(("times", "is_told"), [(1, False), (6, True)])
def test_a_network_that_was_always_slow_gets_no_bare_all_clear(tmp_path, monkeypatch, times, is_told):
    monkeypatch.setattr(Uneven, "_factor", lambda self, ranks, *faults: times if "link" in faults else 1)
    report = Uneven(lambda rank, step: 1).report(tmp_path)
    assert report.verdict_state == "clear" and ("stand still in transfers" in report.verdict) == is_told


@pytest.mark.parametrize("first", [14, 20])
def test_a_delay_is_not_looked_for_where_the_windows_steps_have_their_work(tmp_path, monkeypatch, first):
    monkeypatch.setattr(step_graphs, "STEPS", STEPS)
    job, cured = Uneven(lambda rank, step: 1 + (rank == 1 and step >= first)), Uneven(lambda rank, step: 1)
    assert found(job.report(tmp_path))[0].cost_fraction == pytest.approx(saving_between(job, cured), abs=0.005)


def test_a_slow_network_is_not_charged_for_a_straggler_that_began_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(step_graphs, "STEPS", STEPS)
    healthy = Uneven(lambda rank, step: 1)
    monkeypatch.setattr(Uneven, "_factor", lambda self, ranks, *faults: 1 + 4 * ("link" in faults and self.steps > 40))
    job = Uneven(lambda rank, step: 1 + (rank == 1 and step > 40))
    costs = {finding.kind: finding.cost_fraction for finding in job.report(tmp_path).findings}
    assert costs.keys() == {"straggler", "slow_network"}
    assert sum(costs.values()) == pytest.approx(saving_between(job, healthy), abs=0.01)


def test_a_delay_that_ends_is_not_said_to_begin_where_warm_up_does(tmp_path):
    [finding] = found(Uneven(lambda rank, step: 2.5 if rank == 1 and step <= 11 else 1).report(tmp_path))
    assert "a step until step 11," in finding.message


def meeting_every_eighth_step(slow_ms):
    """A host enqueues a step in 1 ms, and its GPU needs 20. The host waits only for the allreduce."""
    job, gpus = Simulated(3), [0] * 3
    for step in range(1, 81):
        with job.step():
            job.everyone(1)
            gpus = [done + (20 + slow_ms * (rank == 1)) * MS for rank, done in enumerate(gpus)]
            if step % 8 == 0:
                enqueued, job.now = job.now, gpus
                job.collective(name="AllReduce", kind="nccl")
                gpus = list(job.now)
                for rank in job.ranks:
                    job.exchanges[rank][-1]["enqueue_ns"] = enqueued[rank]
    return job


def test_gpus_that_meet_only_now_and_then_do_not_stall_there(tmp_path):
    report = meeting_every_eighth_step(0).report(tmp_path)
    assert (report.findings, report.step_time.median_ns) == ([], pytest.approx(20 * MS, rel=0.05))
    [finding] = meeting_every_eighth_step(10).report(tmp_path / "slow").findings
    assert (finding.rank, finding.cost_fraction) == (1, pytest.approx(1 / 3, abs=0.02))


def test_what_mpiprof_does_on_a_host_that_is_far_ahead_takes_nothing_from_its_gpus_steps(tmp_path):
    job = Uneven(lambda rank, step: 1 + (rank == 1))
    for rank in job.ranks:
        for side in job.exchanges[rank]:
            side["enqueue_ns"] = 0
        job.event(rank, "nvtx", OWN_TIME, *job.step_ends[rank][15:17], domain=OWN_DOMAIN)
    job.report(tmp_path)
    own = read_job(open_run(tmp_path)).own[1]
    assert own[16] == pytest.approx(own[20], rel=0.1)


class RingAttention(Simulated):
    """Each block is computed while the next is passed round. Only NCCL's times show that, outside the window."""

    def __init__(self, factor):
        super().__init__(4)
        self.step_ends = [[] for _ in self.ranks]
        for step in range(1, STEPS + 1):
            with self.step():
                begun = list(self.now)
                for block in range(3):
                    self._block(3 * (step - 1) + block, begun, [6 * factor(rank, step) for rank in self.ranks])
                for rank in self.ranks:
                    self._compute(rank, 12 * factor(rank, step))
                self.collective(2, name="AllReduce", kind="nccl")
            for rank in self.ranks:
                self.exchanges[rank][-1]["enqueue_ns"] = begun[rank]
                self.step_ends[rank].append(self.now[rank])

    def _compute(self, rank, ms):
        self.work(rank, ms, "gemm" if self.steps in WINDOW else None, kind="kernel")

    def _block(self, seq, begun, ms):
        starts = list(self.now)
        for rank in self.ranks:
            sides = {"send": (rank + 1) % 4, "recv": (rank - 1) % 4}
            end = max(starts[each] for each in (rank, *sides.values())) + MS
            for role, peer in sides.items():
                about = {"comm": "cp", "peer": peer, "seq": seq, "fused": True, "enqueue_ns": begun[rank]}
                self.exchange(rank, role, role.title(), starts[rank], end, "nccl", **about)
            self._compute(rank, ms[rank])
            self.now[rank] = max(self.now[rank], end)


@pytest.mark.parametrize("first", [1, 30])
def test_a_rank_that_hides_less_of_its_work_than_the_others_is_not_slow(tmp_path, first):
    job = RingAttention(lambda rank, step: 1.8 if rank == 2 and step >= first else 1)
    [finding] = found(job.report(tmp_path))
    assert finding.rank == 2
    assert finding.cost_fraction == pytest.approx(saving_between(job, RingAttention(lambda rank, step: 1)), abs=0.01)


@pytest.mark.parametrize(("late_ms", "is_clear"), [(0, True), (10, False)])
def test_a_wait_that_the_window_shows_to_be_hidden_is_no_ground_for_doubt(tmp_path, late_ms, is_clear):
    """One GPU begins its exchange before its work, and the other after."""
    job = Simulated(2)
    for step in range(1, 61):
        with job.step():
            begun = job.now[0]
            job.everyone(20, "gemm" if step in WINDOW else None, kind="kernel")
            job.work(1, late_ms * (step > 20))
            job.now[0] = begun
            job.collective(name="AllReduce", kind="nccl")
        for sides in job.exchanges:
            sides[-1]["enqueue_ns"] = begun
    assert (job.report(tmp_path).verdict_state == "clear") == is_clear


def test_gpus_that_all_turn_slow_are_not_compared_with_the_window(tmp_path):
    job, cured = (RingAttention(lambda rank, step, by=by: by if step > 18 else 1) for by in (1.2, 1))
    [finding] = job.report(tmp_path).findings
    assert (finding.kind, finding.evidence["since_step"]) == ("slowdown", 19)
    assert finding.cost_fraction == pytest.approx(saving_between(job, cured), abs=0.01)
