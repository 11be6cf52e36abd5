"""Time added to an MPI call, to an NVTX range and to a whole trivial job, beside nsys and EZTrace in the same run.

python benchmarks/recorder/run.py [--rounds N]
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARTS = Path(os.environ.get("MPIPROF_TEST_HOME", Path.home() / ".cache" / "mpiprof-tests"))
# Debian's Open MPI, since that is the one that Debian's EZTrace is built for.
MPICC, MPIEXEC = "/usr/bin/mpicc.openmpi", "/usr/bin/mpiexec.openmpi"
TRIVIAL = "#include <mpi.h>\nint main(void) { MPI_Init(0, 0); MPI_Barrier(MPI_COMM_WORLD); return MPI_Finalize(); }"


def commands(nsight: Path, program: Path, size: int) -> dict[str, list]:
    launch = [MPIEXEC, "--allow-run-as-root", "--mca", "pml", "ob1", "--bind-to", "core", "-np", str(size)]
    nsys = "profile -t nvtx,mpi --mpi-impl=openmpi -s none --cpuctxsw=none -f true -o r%q{OMPI_COMM_WORLD_RANK}"
    found = {
        "none": [*launch, program],
        "mpiprof": [sys.executable, "-m", "mpiprof", "--force", "-o", "run", "--", *launch, program],
        "nsys": [*launch, nsight / "nsys", *nsys.split(), program],
    }
    if shutil.which("eztrace"):
        found["EZTrace"] = [*launch, "eztrace", "-t", "openmpi", program]
    return found


def measure(tools: dict[str, list], rounds: int) -> dict[str, list[list[float]]]:
    """For each tool, a list for each figure that the program prints, then its wall time. Tools take turns."""
    results = {name: [] for name in tools}
    for _ in range(rounds):
        for name, command in tools.items():
            with tempfile.TemporaryDirectory() as directory:
                start = time.perf_counter()
                output = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout
                printed = re.search(r"^result (.*)", output, re.MULTILINE)
                results[name].append([*map(float, printed[1].split() if printed else []), time.perf_counter() - start])
    return {name: [list(column) for column in zip(*rows, strict=True)] for name, rows in results.items()}


def show(title: str, results: dict[str, list[list[float]]], column: int, unit: str, tools: list[str]) -> None:
    base = statistics.median(results["none"][column])
    added = {name: sorted(value - base for value in results[name][column]) for name in tools if name in results}
    print(f"{title}: {base:.3g} {unit} with no profiler")
    for name, values in added.items():
        middle = statistics.median(values)
        ratio = (
            "" if name == "mpiprof" else f"; mpiprof adds {statistics.median(added['mpiprof']) / middle:.2f} of that"
        )
        print(f"  {name:8} +{middle:.3g} {unit} ({values[0]:.3g} to {values[-1]:.3g}){ratio}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    nsight = next(PARTS.glob("nsight/nsight-compute*/host/target-linux-*"))
    with tempfile.TemporaryDirectory() as directory:
        calls, trivial = Path(directory, "calls"), Path(directory, "trivial")
        source = Path(__file__).with_name("calls.c")
        subprocess.run([MPICC, "-O2", "-isystem", nsight / "nvtx/include", source, "-o", calls], check=True)
        subprocess.run([MPICC, "-xc", "-", "-o", trivial], input=TRIVIAL, text=True, check=True)
        alone, pair = (measure(commands(nsight, calls, size), rounds) for size in (1, 2))
        whole = measure(commands(nsight, trivial, 2), rounds)
    peers = ["mpiprof", "nsys", "EZTrace"]
    print(f"Two clock_gettime calls: {statistics.median(alone['none'][2]):.3g} ns")
    show("MPI_Allreduce, one rank", alone, 0, "ns", peers)
    show("MPI_Allreduce, two ranks", pair, 0, "ns", peers)
    show("NVTX push and pop", alone, 1, "ns", peers[:2])
    show("A trivial job of two ranks", whole, 0, "s", peers[:2])


if __name__ == "__main__":
    main()
