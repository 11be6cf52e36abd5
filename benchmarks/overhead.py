"""What mpiprof adds to a job of 1 ms steps, to a rank's memory, and to the start of Python.

python benchmarks/overhead.py
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5
STEPS = 1500
STEP_WORK = 60_000  # additions: about a millisecond


def job() -> None:
    import numpy as np
    import psutil
    from mpi4py import MPI

    import mpiprof

    world, gradients = MPI.COMM_WORLD, np.ones(1000)
    world.Barrier()
    start = time.perf_counter()
    for _ in range(STEPS):
        with mpiprof.step():
            sum(range(STEP_WORK))
            world.Allreduce(MPI.IN_PLACE, gradients, MPI.MAX)
    step_ms = (time.perf_counter() - start) / STEPS * 1e3
    own = psutil.Process()
    is_supervised = any("mpiprof/rank" in word for word in own.parent().cmdline())
    processes = [own.parent(), *own.parent().children()] if is_supervised else [own]
    if world.rank == 0:
        print(json.dumps([step_ms, sum(process.memory_info().rss for process in processes) / 1e6]))


def show(title: str, unit: str, plain: list[float], profiled: list[float]) -> None:
    base, added = statistics.median(plain), sorted(b - a for a, b in zip(plain, profiled, strict=True))
    middle = statistics.median(added)
    print(f"{title}: {base:.3g} {unit}; {middle:+.3g} ({added[0]:+.3g} to {added[-1]:+.3g}), or {middle / base:+.1%}")


def milliseconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    bin_dir = Path(sys.executable).parent
    line = [
        bin_dir / "mpiexec",
        "--allow-run-as-root",
        "--bind-to",
        "none",
        "-np",
        "2",
        sys.executable,
        __file__,
        "job",
    ]
    plain, profiled = [], []
    with tempfile.TemporaryDirectory() as run:
        for _ in range(ROUNDS):
            for results, prefix in (
                (plain, []),
                (profiled, [bin_dir / "mpiprof", "--quiet", "--force", "-o", run, "--"]),
            ):
                results.append(json.loads(subprocess.check_output([*prefix, *line])))
    for column, (title, unit) in enumerate([("Mean step", "ms"), ("Resident memory, with the supervisor", "MB")]):
        show(title, unit, [row[column] for row in plain], [row[column] for row in profiled])
    starts = [
        (milliseconds(sys.executable, "-c", "pass"), milliseconds(bin_dir / "mpiprof", "--help")) for _ in range(20)
    ]
    show("python -c pass, and mpiprof --help", "ms", *zip(*starts, strict=True))


if __name__ == "__main__":
    job() if sys.argv[1:] == ["job"] else main()
