"""Holds `mpiprof report --json` against what was done to a job."""

from dataclasses import dataclass

from plans import Plan

WORTH_FINDING = 0.1  # of the loop's time. Of a fault that costs less, a finding is neither asked for nor wrong.
UNEVEN = 0.05  # of the loop's time. A run this uneven has a straggler that nobody put there.
_PLANTED_IN = {"input": "load", "io": "_write", "compute": "spin"} | dict.fromkeys(
    ("gc", "blocked", "host_delay"), "begin_step"
)  # functions of jobs/workload.py


@dataclass(frozen=True)
class Trial:
    name: str
    plan: Plan
    saving: float  # the true one
    saving_error: float
    unevenness: float  # of its ranks' work, apart from the fault
    report: dict

    @property
    def stragglers(self):
        return [finding for finding in self.report["findings"] if finding["kind"] == "straggler"]

    @property
    def answer(self):
        """The finding that puts the fault in the right place, if no other puts it elsewhere."""
        if self.plan.fault == "slow_network":
            found = [finding for finding in self.report["findings"] if finding["kind"] == "slow_network"]
            return found[0] if found and not self.stragglers else None
        right = self.stragglers and all(ranks_of(finding) == [self.plan.rank] for finding in self.stragglers)
        return self.stragglers[0] if right else None


def ranks_of(finding):
    """A host's or a stage's finding has no single rank."""
    return finding["evidence"].get("ranks", []) if finding["rank"] is None else [finding["rank"]]


def _is_costly(trial):
    return trial.saving >= WORTH_FINDING and not _is_healthy(trial)


def _is_healthy(trial):
    return trial.plan.is_harmless(trial.saving)


def _has_right_cause(trial):
    return bool(trial.answer) and (trial.plan.fault == "slow_network" or trial.answer["cause"] in trial.plan.causes())


def _has_right_saving(trial):
    predicted = trial.answer and trial.answer["cost_fraction"]
    return predicted is not None and abs(predicted - trial.saving) <= max(trial.saving / 10, 0.03)


def _has_a_line(trial):
    """A fault of the GPU, the network or the host's load is at no line, nor is more work for a model."""
    plan = trial.plan
    in_model = plan.fault == "compute" and (plan.device == "gpu" or plan.job == "pipeline")
    return _is_costly(trial) and plan.fault in _PLANTED_IN and not in_model


def _named_functions(trial):
    frames = (finding["evidence"].get("frame") for finding in trial.stragglers)
    return {frame["function"] for frame in frames if frame}


def _names_the_line(trial):
    return _named_functions(trial) == {_PLANTED_IN[trial.plan.fault]}


def _names_a_wrong_line(trial):
    if trial.plan.fault == "compute" and trial.plan.device == "cpu" and not _has_a_line(trial):
        return False  # A stage's own work is then longer, wherever that is.
    return bool(_named_functions(trial)) and not (_has_a_line(trial) and _names_the_line(trial))


def _replays_well(trial):
    error = trial.report.get("replay_error")
    return error is not None and abs(error) <= 0.03


@dataclass(frozen=True)
class Target:
    name: str
    counts: object  # whether a trial counts for it
    holds: object  # whether what the name says is so for a trial
    lowest: float = 0.0  # the share of trials for which it must
    highest: float = 1.0

    def outcomes(self, trials):
        return [bool(self.holds(trial)) for trial in trials if self.counts(trial)]

    def is_missed_by(self, trial):
        return self.counts(trial) and bool(self.holds(trial)) != (self.lowest > 0)


TARGETS = (
    Target('false "clear"', _is_costly, lambda trial: trial.report.get("verdict_state") == "clear", highest=0),
    Target('"unknown"', bool, lambda trial: trial.report.get("verdict_state", "unknown") == "unknown", highest=0.02),
    Target("right rank", _is_costly, lambda trial: trial.answer, lowest=0.98),
    Target("right rank and cause", _is_costly, _has_right_cause, lowest=0.95),
    Target("healthy, and accused", _is_healthy, lambda trial: trial.stragglers, highest=0.01),
    Target("saving within a tenth, or 3 points", _is_costly, _has_right_saving, lowest=0.95),
    Target("planted line named", _has_a_line, _names_the_line, lowest=0.95),
    Target("a wrong line named", _is_costly, _names_a_wrong_line, highest=0.02),
    Target("unchanged replay within 3%", bool, _replays_well, lowest=1),
)


def table(trials):
    columns = {
        "CPU": [trial for trial in trials if trial.plan.device == "cpu"],
        "simulated GPUs": [trial for trial in trials if trial.plan.device == "gpu"],
        "all": trials,
    }
    lines = [f"{'':<36}{''.join(f'{title:>16}' for title in columns)}  target"]
    for target in TARGETS:
        outcomes = [target.outcomes(some) for some in columns.values()]
        share = sum(outcomes[-1]) / len(outcomes[-1]) if outcomes[-1] else None
        goal = f"at least {target.lowest:.0%}" if target.lowest else f"at most {target.highest:.0%}"
        state = "no trials" if share is None else "met" if target.lowest <= share <= target.highest else "MISSED"
        counts = "".join(f"{f'{sum(each)} of {len(each)}':>16}" for each in outcomes)
        lines.append(f"{target.name:<36}{counts}  {goal}: {state}")
    return "\n".join(lines)


def line(trial):
    plan, report = trial.plan, trial.report
    fault = "no fault"
    if plan.fault:
        every = f" every {plan.every}" * (plan.every > 1)
        fault = f"rank {plan.rank} {plan.fault} in {plan.first}-{plan.last}{every}, {trial.saving:.0%}"
        fault += f" ±{100 * trial.saving_error:.1f}" * bool(trial.saving_error)
    fault += f", uneven by {trial.unevenness:.0%}" * (trial.unevenness >= UNEVEN)
    found = [
        f"{finding['kind']} {ranks_of(finding)} {finding['cause']} {finding['cost_fraction'] or 0:.0%}"
        for finding in report["findings"]
        if finding["kind"] in ("straggler", "slow_network")
    ]
    covered = f", {report['coverage']['fraction']:.0%} covered" if report.get("coverage") else ""
    missed = "; ".join(target.name for target in TARGETS if target.is_missed_by(trial))
    said = f"{report.get('verdict_state')}{covered}: {', '.join(found) or 'nobody'}"
    return f"{trial.name}: {fault} -> {said}" + f"  MISSED {missed}" * bool(missed)
