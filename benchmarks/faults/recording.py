"""Runs a plan's job under mpiprof. Its directory keeps the run, the plan, the job's step times and its output."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
TEST_HOME = Path(os.environ.get("MPIPROF_TEST_HOME", Path.home() / ".cache" / "mpiprof-tests"))
CORES = sorted(os.sched_getaffinity(0))
MPIPROF = [sys.executable, "-m", "mpiprof"]
PLAN, STEPS, LOG, RUN, BY_TURNS = "plan.json", "steps.json", "job.log", "run", "by-turns"

_TIMEOUT_S = 120
_PARTS = {"keras": "horovod", "lammps": "lammps", "trainer": "trainers", "lightning": "trainers"}
_ENVIRONMENT = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


class Failed(Exception):
    pass


def missing_parts(plan):
    needed = [*filter(None, [_PARTS.get(plan.job)]), *["simgpu"] * (plan.device == "gpu")]
    return [part for part in needed if not (TEST_HOME / part / ".installed").exists()]


def record(plan, directory):
    """The plan is written last, so a directory that has one is complete."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    with (directory / LOG).open("w") as log, _competitor(plan, directory):
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        job = subprocess.Popen(
            _command(plan), cwd=directory, env=os.environ | _ENVIRONMENT, start_new_session=True, **streams
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(_TIMEOUT_S)
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGTERM)  # The simulator would not pass it on.
                job.wait()
    if job.returncode or not (directory / STEPS).exists():
        raise Failed(f"the job ended with status {job.returncode}; see {directory / LOG}")
    (directory / PLAN).write_text(json.dumps(asdict(plan)))


def report(directory, gather=False):
    for words in [["gather", RUN]] * gather + [["report", RUN, "--json"]]:
        done = subprocess.run([*MPIPROF, *words], cwd=directory, capture_output=True, text=True)
        if done.returncode:
            raise Failed(f"mpiprof {words[0]} failed: {done.stderr.strip()[-500:]}")
    return json.loads(done.stdout)


def _command(plan):
    # Gloo and Horovod each keep a thread busy beside the script's.
    threads = plan.ranks * (1 if plan.job in ("mpi", "lammps") else 2)
    machine = {
        "cores": CORES,
        "on_cpu": 1.0 if threads <= len(CORES) else 0.5 * min(len(CORES) / plan.ranks, 1),
        "packages": str(TEST_HOME / "trainers"),
    }
    script = [HERE / "jobs" / f"{plan.job}_job.py", json.dumps(asdict(plan) | machine)]
    gpus = TEST_HOME / "simgpu"
    mpiprof = [*MPIPROF, "-o", RUN, *["--tracer", "none", "--no-gather"] * bool(plan.turn_steps)]
    if plan.job in ("mpi", "keras", "lammps"):
        python = sys.executable if plan.job == "mpi" else TEST_HOME / _PARTS[plan.job] / "bin" / "python"
        words = [*mpiprof, "-np", plan.ranks, python, *script]
    else:
        torchrun = (gpus / "bin" if plan.device == "gpu" else Path(sys.executable).parent) / "torchrun"
        words = [*mpiprof, "--", torchrun, "--standalone", "--nproc-per-node", plan.ranks, *script]
    if plan.device == "gpu":
        simgpu = ["env", f"CUDA_HOME={gpus / 'cuda'}", sys.executable, HERE.parents[1] / "tests/rigs/simgpu/simgpu"]
        words = [*simgpu, "--gpus", plan.ranks, "--python", gpus / "bin" / "python", *["--spin"] * plan.spin, *words]
    return list(map(str, words))


@contextlib.contextmanager
def _competitor(plan, directory):
    """A stranger on the rank's core, of which mpiprof sees nothing. It runs while the rank keeps a file in place."""
    if plan.fault != "cpu_contention":
        yield
        return
    done = threading.Event()
    core = str(CORES[plan.rank % len(CORES)])
    with subprocess.Popen(["taskset", "--cpu-list", core, "sha1sum", "/dev/zero"]) as busy:

        def follow():
            while not done.wait(0.01):
                busy.send_signal(signal.SIGCONT if (directory / "compete").exists() else signal.SIGSTOP)

        follower = threading.Thread(target=follow)
        follower.start()
        try:
            yield
        finally:
            done.set()
            follower.join()
            busy.kill()
