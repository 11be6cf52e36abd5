"""How the time and memory of `mpiprof gather` (tables, analysis, timeline and report) grow with the run.

python benchmarks/gather/run.py [RANKSxEVENTS ...]

One real rank is recorded, and its files stand for every rank's. Each size is compared with the one before it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARTS = Path(os.environ.get("MPIPROF_TEST_HOME", Path.home() / ".cache" / "mpiprof-tests"))
MPIPROF = [sys.executable, "-m", "mpiprof"]
SIZES = ["64x100000", "64x1000000", "102x5000", "1024x5000"]


def make_run(program: Path, run: Path, ranks: int, events: int) -> None:
    subprocess.run([*MPIPROF, "--quiet", "-np", "1", "-o", run, program, str(events)], check=True)
    job = json.loads((run / "job.json").read_text())
    (run / "job.json").write_text(json.dumps(job | {"size": ranks}))
    first = run / "ranks" / "0"
    state = json.loads((first / "rank.json").read_text())
    for definitions in first.glob("process-*.jsonl"):
        definitions.write_text(definitions.read_text().replace('"number":1,', f'"number":{ranks},'))
    for rank in range(ranks):
        directory = run / "ranks" / str(rank)
        if rank:
            directory.mkdir()
            for path in [*first.glob("process-*"), *first.glob("*.bin")]:
                (directory / path.name).hardlink_to(path)
        (directory / "rank.json").write_text(json.dumps(state | {"rank": rank, "size": ranks, "family": ""}))


def gather(run: Path) -> tuple[float, int]:
    """Seconds, and peak memory in MiB."""
    start = time.perf_counter()
    process = subprocess.Popen([*MPIPROF, "gather", run], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss // 1024


def main() -> None:
    headers = next(PARTS.glob("nsight/nsight-compute*/host/target-linux-*/nvtx/include"))
    source, earlier = Path(__file__).with_name("steps.c"), (0, 0, 0.0)
    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "steps")
        subprocess.run([PARTS / "mpich/bin/mpicc", "-O2", "-isystem", headers, source, "-o", program], check=True)
        for size in sys.argv[1:] or SIZES:
            ranks, events = map(int, size.split("x"))
            make_run(program, Path(directory, size), ranks, events)
            seconds, peak_mib = gather(Path(directory, size))
            ratio = (
                f", {seconds / earlier[2]:.1f} times the last" if ranks == earlier[0] or events == earlier[1] else ""
            )
            rate = ranks * events / seconds / 1e6
            print(f"{ranks} ranks of {events} events: {seconds:.1f} s ({rate:.2f} M/s){ratio}; peak {peak_mib} MiB")
            earlier = (ranks, events, seconds)


if __name__ == "__main__":
    main()
