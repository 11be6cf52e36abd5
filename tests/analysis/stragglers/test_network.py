"""Slow transfers that no single collective or message shows."""

import pytest

from tests.analysis.simulated import MS, Simulated, found, training
from tests.analysis.step_graphs import saving_between

STEPS, FIRST, PART = 41, 21, 1 << 20
PAIRS, ACROSS = ([0, 1], [2, 3]), ([0, 2], [1, 3])


class OnGpus(Simulated):
    """Four ranks with steps of `work(rank, step)` and then `meet(job)`. A mebibyte takes a millisecond."""

    def __init__(self, meet, slow_link=None, work=lambda rank, step: 20, first=FIRST, every=1):
        super().__init__(4)
        self.slow_link, self.first, self.every = slow_link, first, every
        self.step_ends = [[] for _ in self.ranks]
        for step in range(1, STEPS + 1):
            with self.step():
                self.begun = list(self.now)
                for rank in self.ranks:
                    self.work(rank, work(rank, step))
                meet(self)
            for rank in self.ranks:
                self.step_ends[rank].append(self.now[rank])

    def batch(self, comm, sides):
        """`sides` has each rank's role, peer and size for all that it launches as one kernel."""
        starts, number = list(self.now), self._next(comm)
        for rank, own in sides.items():
            ranks = {rank, *(peer for _, peer, _ in own)} - {None}
            ranks = sides.keys() if own[0][0] == "collective" else ranks
            received = (sum(size for role, _, size in sides[each] if role != "send") for each in ranks)
            factor = 5 if self.slow_link in ranks and self.steps >= self.first and self.steps % self.every == 0 else 1
            self.now[rank] = max(starts[each] for each in ranks) + max(received) * factor * MS // PART
            for place, (role, peer, size) in enumerate(own):
                name, seq = (role.title(), number) if peer is not None else ("AllReduce", number * len(own) + place)
                times, shared = (starts[rank], self.now[rank]), {"bytes": size, "enqueue_ns": self.begun[rank]}
                self.event(rank, "nccl", name, *times, **shared)
                about = {"comm": comm, "comm_size": len(sides), "peer": peer, "seq": seq, "fused": True}
                self.exchange(rank, role, name, *times, "nccl", **about, **shared)

    def all_to_all(self, ranks=range(4), sent_to=lambda rank: PART):
        def of(rank):
            peers = [peer for peer in ranks if peer != rank]
            return [side for peer in peers for side in (("send", peer, sent_to(peer)), ("recv", peer, sent_to(rank)))]

        self.batch(f"ep{ranks[0]}", {rank: of(rank) for rank in ranks})

    def coalesced(self, ranks=range(4)):
        self.batch(f"dp{ranks[0]}", {rank: [("collective", None, PART)] * 3 for rank in ranks})

    def pass_round(self):
        sides = {rank: [("send", (rank + 1) % 4, 3 * PART), ("recv", (rank - 1) % 4, 3 * PART)] for rank in self.ranks}
        self.batch("cp", sides)

    def experts_and_replicas(self):
        for ranks in PAIRS:
            self.all_to_all(ranks)
        for ranks in ACROSS:
            self.coalesced(ranks)


@pytest.mark.parametrize(
    ("meet", "kind", "rank"),
    [
        (OnGpus.all_to_all, "slow_network", None),
        (OnGpus.coalesced, "slow_network", None),
        (OnGpus.pass_round, "straggler", 2),
        (OnGpus.experts_and_replicas, "straggler", 2),
    ],
)
def test_a_slow_link_shows_in_operations_that_run_as_one_kernel(tmp_path, meet, kind, rank):
    job, healthy = OnGpus(meet, slow_link=2), OnGpus(meet)
    [finding] = job.report(tmp_path / "slow").findings
    assert (finding.kind, finding.rank, finding.evidence["since_step"]) == (kind, rank, FIRST)
    assert finding.cost_fraction == pytest.approx(saving_between(job, healthy), abs=0.015)
    assert healthy.report(tmp_path / "healthy").verdict_state == "clear"


def test_an_all_to_all_counts_once_in_its_group(tmp_path):
    [group] = OnGpus(OnGpus.all_to_all, work=lambda rank, step: 20 + 4 * (rank == 0)).report(tmp_path).groups
    assert (group.name, group.bytes, group.bus_bytes_per_second) == ("ep0", STEPS * 3 * PART, PART * 1000)
    assert (group.transfer_ns, group.wait_ns) == (STEPS * 3 * MS, STEPS * 3 * MS)


def test_a_popular_expert_is_neither_a_slow_gpu_nor_a_slow_network(tmp_path):
    def is_popular(rank, step):
        return rank == 2 and step >= FIRST

    def meet(job):
        job.all_to_all(sent_to=lambda rank: 4 * PART if is_popular(rank, job.steps) else PART)

    [finding] = OnGpus(meet, work=lambda rank, step: 20 + 15 * is_popular(rank, step)).report(tmp_path).findings
    assert (finding.rank, finding.cause, finding.evidence["received_bytes_ratio"]) == (2, "compute", 4)


@pytest.mark.parametrize(("slow_ms", "state"), [(2, "clear"), (12, "found")])
def test_a_network_that_turns_slow_under_fused_tensors_is_found(tmp_path, slow_ms, state):
    def meet(job):
        job.collective(slow_ms if job.steps >= FIRST else 2, comm="horovod:a", name="allreduce", kind="horovod")

    report = training(3, STEPS, meet=meet).report(tmp_path)
    assert report.verdict_state == state
    lost_ms = (slow_ms - 2) * 21
    costs = [finding.cost_fraction for finding in found(report, "slow_network")]
    assert costs == [pytest.approx(lost_ms / (lost_ms + 40 * 12), abs=0.001)] * (state == "found")


@pytest.mark.parametrize(("slow_link", "slow_gpu"), [(2, None), (None, 2)])
def test_steps_of_two_kinds_are_each_priced_as_what_they_are(tmp_path, slow_link, slow_gpu):
    """As in a GAN, whose generator is trained after every third step."""

    def meet(job):
        for _ in range(3 if job.steps % 3 == 0 else 1):
            job.coalesced()

    def work(rank, step, slow=None):
        return (50 if step % 3 == 0 else 15) * (1.6 if rank == slow and step >= FIRST else 1)

    job = OnGpus(meet, slow_link, lambda rank, step: work(rank, step, slow_gpu))
    [finding] = job.report(tmp_path).findings
    assert finding.cost_fraction == pytest.approx(saving_between(job, OnGpus(meet, work=work)), abs=0.01)


def test_a_link_that_was_always_slow_is_named_though_most_routes_have_it(tmp_path):
    job = OnGpus(OnGpus.pass_round, slow_link=2, first=1)
    [finding] = job.report(tmp_path).findings
    assert (finding.rank, finding.cause) == (2, "link")
    assert finding.cost_fraction == pytest.approx(saving_between(job, OnGpus(OnGpus.pass_round)), abs=0.015)


@pytest.mark.parametrize("every", [2, 5])
@pytest.mark.parametrize(("meet", "rank"), [(OnGpus.coalesced, None), (OnGpus.experts_and_replicas, 2)])
def test_a_link_that_is_slow_now_and_then_is_found(tmp_path, meet, rank, every):
    job = OnGpus(meet, slow_link=2, first=1, every=every)
    [finding] = job.report(tmp_path).findings
    assert (finding.rank, finding.evidence["every_steps"]) == (rank, every)
    assert finding.cost_fraction == pytest.approx(saving_between(job, OnGpus(meet)), abs=0.015)
