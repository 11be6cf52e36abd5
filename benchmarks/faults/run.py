"""Injects faults into real jobs, and scores mpiprof's verdict on them.

Each seed draws a job, a fault, its rank, its size and its steps. DIRECTORY keeps the runs: one that is there already is
not run again, and all are scored with today's mpiprof.

    python benchmarks/faults/run.py DIRECTORY --seeds tuning --count 15
    python benchmarks/faults/run.py DIRECTORY --seeds reporting --count 300 --minutes 60
    python benchmarks/faults/run.py DIRECTORY --seeds reporting --score-only
"""

import argparse
import itertools
import json
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import plans
import recording
import scoring
import truth


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", choices=plans.FIRST_SEED, default="tuning", help="never tune on those for reporting")
    parser.add_argument("--count", type=int, default=30, help="how many seeds (default: 30)")
    parser.add_argument("--jobs", nargs="+", choices=plans.JOBS, default=plans.JOBS)
    parser.add_argument("--devices", nargs="+", choices=["cpu", "gpu"], default=["cpu", "gpu"])
    parser.add_argument("--minutes", type=float, default=math.inf, help="begin no more seeds after this long")
    parser.add_argument("--list", action="store_true", help="print the plans, and run nothing")
    parser.add_argument("--score-only", action="store_true", help="score what is there, and run nothing")
    parser.add_argument("--gather", action="store_true", help="gather each run again, after a change to the readers")
    return parser.parse_args()


def is_chosen(plan, options):
    return plan.job in options.jobs and plan.device in options.devices


def drawn(options):
    if not any(job in options.jobs and device in options.devices for job, device in plans.SETUPS):
        sys.exit("None of those jobs runs on those devices.")
    every = ((seed, plans.draw(seed)) for seed in itertools.count(plans.FIRST_SEED[options.seeds]))
    return list(itertools.islice(((seed, plan) for seed, plan in every if is_chosen(plan, options)), options.count))


def healthy_name(plan):
    return f"healthy-{plan.setup()}"


def record_all(seeds, home, minutes):
    """Returns how many jobs failed."""
    if missing := sorted({part for _, plan in seeds for part in recording.missing_parts(plan)}):
        sys.exit(f"First run scripts/install-test-part {' '.join(missing)}, or leave their jobs out with --jobs.")
    deadline, failures = time.monotonic() + 60 * minutes, 0
    for seed, plan in itertools.takewhile(lambda _: time.monotonic() < deadline, seeds):
        runs = {healthy_name(plan): plan.healthy()} if truth.needs_healthy_run(plan) else {}
        runs[f"{seed}-{plan.setup()}"] = plan
        if turns := truth.by_turns(plan):
            runs[f"{seed}-{plan.setup()}/{recording.BY_TURNS}"] = turns
        for name, each in runs.items():
            if not (home / name / recording.PLAN).exists():
                began = time.monotonic()
                try:
                    recording.record(each, home / name)
                    print(f"{name}: recorded in {time.monotonic() - began:.0f} s", flush=True)
                except recording.Failed as error:
                    print(f"{name}: {error}", flush=True)
                    failures += 1
                    break
    return failures


def trial_of(directory, plan, report):
    run, saving = truth.timed(directory), truth.Saving(0.0)
    if truth.by_turns(plan):
        saving = truth.saving_by_turns(plan, run, truth.timed(directory / recording.BY_TURNS))
    elif plan.fault and plan.device == "gpu":
        healthy = truth.timed(directory.with_name(healthy_name(plan))) if truth.needs_healthy_run(plan) else None
        saving = truth.saving_on_gpus(plan, run, healthy)
    return scoring.Trial(directory.name, plan, saving.share, saving.error, truth.unevenness(plan, run), report)


def trial(directory, plan, gather):
    try:
        report = recording.report(directory, gather)
    except recording.Failed as error:
        print(f"{directory.name}: {error}")
        report = {"verdict_state": "unknown", "findings": []}
    return trial_of(directory, plan, report)


def score_all(home, options):
    files = sorted(home.glob(f"*/{recording.PLAN}"), key=lambda file: file.stat().st_mtime)
    kept = [(file.parent, plans.Plan(**json.loads(file.read_text()))) for file in files]
    chosen = [(directory, plan) for directory, plan in kept if is_chosen(plan, options)]
    if not chosen:
        sys.exit(f"{home} holds no such runs.")
    with ThreadPoolExecutor(len(recording.CORES)) as pool:
        trials = list(pool.map(lambda run: trial(*run, options.gather), chosen))
    print(*map(scoring.line, trials), sep="\n")
    print(f"\n{len(trials)} runs of the {options.seeds} seeds. Faults count from {scoring.WORTH_FINDING:.0%}.")
    print(scoring.table(trials))
    even = [trial for trial in trials if trial.unevenness < scoring.UNEVEN]
    print(
        f"\nThe {len(even)} whose own timers show ranks within {scoring.UNEVEN:.0%} of each other, but for the fault."
    )
    print(scoring.table(even))


def main():
    options = arguments()
    home = options.directory.resolve() / options.seeds
    if options.list:
        return print(*(f"{seed}: {plan}" for seed, plan in drawn(options)), sep="\n")
    failures = 0 if options.score_only else record_all(drawn(options), home, options.minutes)
    score_all(home, options)
    return f"{failures} jobs failed, and are not in the table." if failures else None


if __name__ == "__main__":
    sys.exit(main())
