"""Seeded jobs of any mix of data, tensor and pipeline parallelism, with one fault whose true cost is known.

The truth is the same job, with the same noise, played without the fault.
"""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from tests.analysis.simulated import Simulated

STEPS, BUCKETS = 24, 3


@dataclass(frozen=True)
class Plan:
    replicas: int = 4
    stages: int = 1
    shards: int = 1
    microbatches: int = 1
    on_gpu: bool = False  # only NCCL's operations show, and gradients cross while the backward pass goes on
    fault: str | None = None  # slow, late, link or stage
    rank: int = 0
    size: float = 0.5
    first: int = 1
    last: int = STEPS
    noise: float = 0.01
    stage_work: tuple = ()  # of each stage, if they differ by design
    seed: int = 0

    @property
    def grid(self):
        return np.arange(self.replicas * self.stages * self.shards).reshape(self.stages, self.replicas, self.shards)

    @property
    def culprits(self):
        return self.grid[self.rank // self.grid[0].size].ravel().tolist() if self.fault == "stage" else [self.rank]


def drawn(seed, ranks):
    random = np.random.default_rng(seed)
    stages, shards = (int(random.choice(sizes)) for sizes in ([1, 1, 2, 4], [1, 2]))
    shards = min(shards, ranks // stages // 2)
    faults = [None, "slow", "slow", "late", *["link"] * (shards > 1), *["stage"] * (stages > 1)]
    fault, first = random.choice(faults), int(random.choice([1, random.integers(6, 14)]))
    return Plan(
        replicas=ranks // stages // shards,
        stages=stages,
        shards=shards,
        microbatches=int(random.integers(2, 4)) if stages > 1 else 1,
        on_gpu=bool(random.integers(2)),
        fault=fault,
        rank=int(random.integers(ranks)),
        size=float(random.uniform(0.4, 1.2)) * (6 if fault == "link" else 1),
        first=first,
        last=int(random.choice([STEPS, first + 10])) if first > 1 else STEPS,
        seed=seed,
    )


def drawn_pipeline(seed):
    """Stages that have no replica to be compared with, and are not alike."""
    random = np.random.default_rng(seed)
    stages, first = int(random.choice([2, 4, 8])), int(random.choice([1, *random.integers(7, 14, 2)]))
    return Plan(
        replicas=1,
        stages=stages,
        microbatches=int(random.integers(2, 5)),
        stage_work=tuple(random.uniform(0.9, 1.0, stages)),
        on_gpu=bool(random.integers(2)),
        # More work from the first step on cannot be told from the design.
        fault=random.choice([None, "late", "late", *["slow"] * 2 * (first > 1)]),
        rank=int(random.integers(stages)),
        size=float(random.uniform(0.3, 1.2)),
        first=first,
        last=int(random.choice([STEPS, first + 10])) if first > 1 else STEPS,
        seed=seed,
    )


def true_saving(plan):
    return saving_between(Played(plan), Played(replace(plan, fault=None)))


def saving_between(job, cured):
    """Without the first step, which is warm-up."""
    took, would_take = (max(ends[-1] - ends[0] for ends in each.step_ends) for each in (job, cured))
    return 1 - would_take / took


class Played(Simulated):
    def __init__(self, plan):
        super().__init__(plan.grid.size)
        self.plan, self.random = plan, np.random.default_rng(plan.seed)
        self.step_ends, self.enqueued = [[] for _ in self.ranks], [0] * plan.grid.size
        for _ in range(STEPS):
            with self.step():
                self._step()
            for rank in self.ranks:
                self.step_ends[rank].append(self.now[rank])

    def exchange(self, rank, role, name, start, end, kind="mpi", **columns):
        if self.plan.on_gpu:
            kind, columns = "nccl", columns | {"enqueue_ns": self.enqueued[rank]}
        super().exchange(rank, role, name, start, end, kind, **columns)

    def event(self, rank, kind, name, start, end, **columns):
        if kind == "mpi" and self.plan.on_gpu:
            kind, columns = "nccl", columns | {"enqueue_ns": self.enqueued[rank]}
        super().event(rank, kind, name, start, end, **columns)

    def _factor(self, ranks, *faults):
        plan = self.plan
        strikes = plan.fault in faults and plan.first <= self.steps <= plan.last
        return 1 + plan.size * (strikes and not set(plan.culprits).isdisjoint(ranks))

    def _compute(self, rank, ms):
        ms *= self.plan.stage_work[rank // self.plan.grid[0].size] if self.plan.stage_work else 1
        self.work(rank, ms * self._factor([rank], "slow", "stage") * (1 + self.plan.noise * self.random.normal()))

    def _step(self):
        plan, grid = self.plan, self.plan.grid
        for rank in self.ranks:
            self.work(rank, 1 + 40 * (self._factor([rank], "late") - 1), "load_batch")
            self.enqueued[rank] = self.now[rank]
        ready = [[] for _ in self.ranks]
        for order, ms in ((grid, 10), (grid[::-1], 20)):
            for _ in range(plan.microbatches):
                for place, stage in enumerate(order):
                    for replica, shards in enumerate(stage.tolist()):
                        for shard, rank in enumerate(shards):
                            if place:
                                self.receive(rank, int(order[place - 1, replica, shard]), ms=0.1)
                            ready[rank].clear()
                            for _ in range(BUCKETS):
                                self._compute(rank, ms / BUCKETS)
                                ready[rank].append(self.now[rank])
                        if plan.shards > 1:
                            self.collective(2 * self._factor(shards, "link"), shards, f"tp{shards[0]}", size=1 << 22)
                        if place + 1 < plan.stages:
                            for shard, rank in enumerate(shards):
                                self.send(rank, int(order[place + 1, replica, shard]))
        overlaps = plan.on_gpu and plan.shards == plan.stages == 1
        for ranks in grid.transpose(0, 2, 1).reshape(-1, plan.replicas).tolist():
            done, free = [self.now[rank] for rank in ranks], 0
            for bucket in range(BUCKETS if overlaps else 1):
                for rank in ranks if overlaps else ():
                    self.now[rank] = max(ready[rank][bucket], free)
                self.collective(3 * self._factor(ranks, "link"), ranks, f"dp{ranks[0]}")
                free = self.now[ranks[0]]
            assert free >= max(done)
        for rank in self.ranks:
            self._compute(rank, 2)
        if plan.stages > 1:  # The gradients' norm.
            self.collective(0.1, size=4)


class PlayedWithoutSteps(Played):
    @contextmanager
    def step(self):
        self.steps += 1
        yield
