"""What a fault really cost, from the step times that the job took of itself. Nothing here comes from mpiprof."""

import json
import re
from dataclasses import dataclass, replace
from statistics import mean, median, median_low, stdev

_MARGIN_STEPS = 2  # a loader fetches ahead, so a fault may show a little outside its steps
_ENOUGH_STEPS = 20
_TURN_STEPS, _LEAST_TURNS = 12, 21  # Within its margins, a turn holds two cycles of an occasional fault.


@dataclass(frozen=True)
class Timed:
    """A run, by its own clock."""

    steps_s: list  # of steps 1, 2 and so on
    delays_s: list  # of each collection or write, whose length differs from run to run
    uneven_s: float  # how much longer one rank worked than a middling one, apart from the fault


@dataclass(frozen=True)
class Saving:
    share: float  # of the loop's time
    error: float = 0.0  # its standard error, where that is known


def timed(directory):
    def read(pattern):
        return [json.loads(file.read_text()) for file in directory.glob(pattern)]

    work_s = read("work-*.json") or [0]
    uneven_s = max(work_s) - median_low(work_s)
    for log in directory.glob("lammps.log"):  # Its table of timings has the least, the mean and the most of any rank.
        rows = re.findall(r"^(?:Pair|Neigh) +\| (\S+) +\| \S+ +\| (\S+)", log.read_text(), re.MULTILINE)
        uneven_s = sum(float(most) - float(least) for least, most in rows)
    return Timed(*read("steps.json"), next(iter(read("delays.json")), []), uneven_s)


def unevenness(plan, run):
    """As a share of the loop. A core may be slow for a while, or a stage have more work, with no fault put there."""
    return run.uneven_s / sum(run.steps_s) * (plan.fault != "cpu_contention")


def by_turns(plan):
    """The run that prices a fault on the CPU, whose pace drifts too much for distant steps to be compared."""
    if plan.device != "cpu" or plan.is_harmless(saving=1):
        return None
    turns = max(2 * plan.steps // _TURN_STEPS, _LEAST_TURNS) | 1
    return replace(plan, steps=turns * _TURN_STEPS, turn_steps=_TURN_STEPS)


def needs_healthy_run(plan):
    """Whether too few of its own steps are free of the fault. Such runs also show who is accused with no fault."""
    return bool(plan.fault) and len(_split(plan, range(plan.steps - 1))[0]) < _ENOUGH_STEPS


def saving_on_gpus(plan, run, healthy_run=None):
    """Simulated GPUs keep their pace, so any steps without the fault will do."""
    healthy, faulty = _split(plan, run.steps_s)
    usual = _without_pauses(healthy_run.steps_s[1:] if healthy_run else healthy)
    faulty = _without_pauses(faulty, _allowance_s(plan, usual))
    return Saving((sum(faulty) - len(faulty) * mean(usual)) / (sum(faulty) + len(healthy) * mean(usual)))


def saving_by_turns(plan, run, turns_run):
    """Each turn with the fault is compared with the two beside it."""
    starts = range(0, len(turns_run.steps_s), _TURN_STEPS)
    turns = [mean(turns_run.steps_s[at + _MARGIN_STEPS : at + _TURN_STEPS - _MARGIN_STEPS]) for at in starts]
    added_s = [turns[at] - turns[at + side] for at in range(1, len(turns), 2) for side in (-1, 1)]
    healthy, faulty = _split(plan, run.steps_s)
    healthy, faulty = _without_pauses(healthy), _without_pauses(faulty, _allowance_s(plan, turns[::2]))
    struck = sum(step % plan.every == 0 for step in range(max(plan.first, 2), min(plan.last, plan.steps - 1) + 1))
    scale = struck * plan.every / (sum(healthy) + sum(faulty))
    if run.delays_s:
        scale *= mean(run.delays_s) / mean(turns_run.delays_s)
    elif plan.fault == "cpu_contention":  # It takes a share of the time, and not an amount.
        scale *= median(faulty) / median(turns[1::2])
    return Saving(scale * median(added_s), scale * stdev(added_s) / (len(added_s) / 2) ** 0.5)


def _split(plan, steps_s):
    """The steps without the fault, and those with it. The first step is start-up."""
    span = range(plan.first - _MARGIN_STEPS, plan.last + _MARGIN_STEPS + 1)
    numbered = list(enumerate(steps_s, 1))[1:]
    return [s for step, s in numbered if step not in span], [s for step, s in numbered if step in span]


def _allowance_s(plan, usual_s):
    """What an occasional fault adds to one step is no pause."""
    return 2 * plan.size * plan.every * mean(usual_s)


def _without_pauses(steps_s, allowance_s=0.0):
    """A step in which a tracer starts or saves is far longer than the rest. It counts as their mean."""
    if not steps_s:
        return []
    limit_s = 2 * median(steps_s) + allowance_s
    usual_s = mean(s for s in steps_s if s <= limit_s)
    return [s if s <= limit_s else usual_s for s in steps_s]
