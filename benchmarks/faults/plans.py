"""From a seed to a job and its fault. Nothing here may be changed because of how mpiprof does on it."""

import random
from dataclasses import dataclass, replace

# Once a fix has been made for a miss on the seeds for reporting, they move on by a million.
FIRST_SEED = {"tuning": 0, "reporting": 7_000_000}
HIDDEN = 0.02  # of the loop's time
CYCLE_STEPS = 4  # an occasional fault comes once in each

# Seeds go round these, so that any few cover many. Each has its numbers of ranks.
SETUPS = {
    ("mpi", "cpu"): (2, 2, 3, 4, 8),
    ("ddp", "gpu"): (2, 2, 4),
    ("trainer", "cpu"): (2,),
    ("fsdp", "gpu"): (2, 2, 4),
    ("lammps", "cpu"): (2,),
    ("pipeline", "gpu"): (2, 4),
    ("lightning", "cpu"): (2,),
    ("tensor_parallel", "gpu"): (2, 4),
    ("ddp", "cpu"): (2, 2, 3),
    ("keras", "cpu"): (2,),
    ("trainer", "gpu"): (2,),
    ("pipeline", "cpu"): (2, 4),
    ("fsdp", "cpu"): (2,),
    ("lightning", "gpu"): (2,),
    ("tensor_parallel", "cpu"): (2,),
}
JOBS = sorted({job for job, _ in SETUPS})
# Horovod's spinning threads shift its pace for seconds at a time, so a short run cannot give its saving.
_STEPS = {"keras": 240, "lammps": 160}
_TINY = 0.01
_HARMLESS = 0.15  # the share of seeds whose fault is meant to cost nothing


@dataclass(frozen=True)
class Plan:
    job: str
    device: str  # cpu, or gpu for simulated ones
    ranks: int
    steps: int
    replicas: int = 1  # of a pipeline or of a tensor-parallel model
    spin: bool = False  # the host waits for its GPU at 100% CPU
    sync_every: int = 0  # steps between two reads of the loss by a GPU job's host; 0 for never
    pinned: bool = False  # each rank has a core of its own
    fault: str | None = None
    rank: int = 0
    size: float = 0.0  # what the fault adds to that rank, as a share of a healthy step
    first: int = 1  # the fault's steps, counted from 1
    last: int = 0
    every: int = 1
    turn_steps: int = 0  # if not 0, the fault is off and on by turns, for so many steps each

    def healthy(self):
        return replace(self, fault=None, rank=0, size=0.0, first=1, last=0, every=1)

    def setup(self):
        """The same for plans whose healthy runs are the same."""
        details = [f"{self.replicas}replicas"] * (self.replicas > 1) + ["spin"] * self.spin + ["pinned"] * self.pinned
        details += [f"sync{self.sync_every}"] * bool(self.sync_every)
        return "-".join([self.job, f"{self.device}{self.ranks}", *details])

    def is_harmless(self, saving):
        """By design, or because a GPU's queue of work hid a delay on its host. Other faults are at most hard to see."""
        if self.device == "gpu" and self.fault in ("host_delay", "input", "gc", "io"):
            return saving < HIDDEN
        return self.fault in (None, "late_post") or self.size == _TINY

    def causes(self):
        """Those that a right answer may give."""
        # A stage without a replica or a healthy past has nothing by which to tell a slow GPU from more work.
        if self.fault == "gpu_slow" and self.job == "pipeline" and self.replicas == 1 and self.first == 1:
            return {"gpu_slow", "compute"}
        return {"blocked" if self.fault == "host_delay" else self.fault}


def draw(seed):
    draws = random.Random(seed)
    (job, device), sizes = list(SETUPS.items())[seed % 1_000_000 % len(SETUPS)]
    ranks = draws.choice(sizes)
    plan = Plan(job, device, ranks, _STEPS.get(job, 80))
    if ranks == 4 and job in ("pipeline", "tensor_parallel"):
        plan = replace(plan, replicas=draws.choice([1, 2, 2]))
    if device == "gpu":
        # Trainer and Lightning decide for themselves when to read the loss.
        sync_every = 0 if job in ("trainer", "lightning") else draws.choice([0, 1, 10])
        plan = replace(plan, spin=ranks == 2 and draws.random() < 0.5, sync_every=sync_every)
    harmless = draws.random() < _HARMLESS
    fault = draws.choice(_harmless_faults(plan) if harmless else _faults(plan))
    size = _TINY if fault == "compute" and harmless else round(0.2 * 7 ** draws.random(), 3)
    first, last = _span(plan.steps, draws, may_be_all=fault != "slow_network")
    occasional = fault in ("input", "gc", "io", "blocked") and draws.random() < 0.25
    return replace(
        plan,
        sync_every=0 if fault == "host_delay" else plan.sync_every,
        pinned=fault == "cpu_contention",
        fault=fault,
        rank=draws.randrange(ranks),
        size=min(size, 0.4) if fault == "host_delay" else size,
        first=first,
        last=last,
        every=CYCLE_STEPS if occasional else 1,
    )


def _faults(plan):
    on_host = ["gc", "io", *["input"] * (plan.job != "lammps")]
    if plan.device == "cpu":
        return [*on_host, "compute", "compute", "blocked", *["cpu_contention"] * (plan.ranks == 2)]
    # One group's transfers are slow for all of its ranks alike. It takes two to tell whose link it is.
    transfers = ["link"] if plan.replicas > 1 else ["slow_network"]
    # The ranks of a tensor-parallel group share each batch.
    more_work = ["compute"] * (plan.job != "tensor_parallel")
    return [*on_host, *transfers, "gpu_slow", "gpu_slow", "gpu_throttle", *more_work]


def _harmless_faults(plan):
    """A host may sleep while its GPU has work queued, and a rank may post late what nobody needs yet."""
    if plan.device == "gpu":
        return ["host_delay"]
    return ["compute", *["late_post"] * 2 * (plan.job == "mpi")]


def _span(steps, draws, may_be_all):
    """All of the run, or from some step on, or for a while."""
    shape = draws.choice(["all"] * 2 * may_be_all + ["onset"] * 2 + ["passing"])
    if shape == "all":
        return 1, steps
    if shape == "onset":
        return draws.randint(2 if may_be_all else steps // 4, steps * 2 // 3), steps
    first = draws.randint(2, steps // 2)
    return first, first + draws.randint(steps // 4, steps * 2 // 5)
