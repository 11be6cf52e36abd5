"""Real ranks on a machine that may be busy, and has fewer cores than there are ranks."""

import json

import pytest

from mpiprof.analysis.analyse import analyse
from mpiprof.trace.store import open_run
from tests.analysis.simulated import MS, found
from tests.rigs.commands import mpiprof
from tests.rigs.environments import REPO, bin_dir, installed

pytestmark = pytest.mark.slow

SLEEPER = """
import sys, time
from mpi4py import MPI
import mpiprof

world, late = MPI.COMM_WORLD, sys.argv[1]
for step in range(30):
    with mpiprof.step():
        time.sleep(0.01)
        if late == str(world.rank) or (late == "rotating" and step % world.size == world.rank):
            time.sleep(0.03)
        world.allreduce(step)
"""
FAULTS = REPO / "benchmarks" / "faults" / "jobs"
QUICK_START = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}


def stragglers(directory, ranks, *command):
    mpiprof("-np", ranks, "-o", "run", *command, cwd=directory, env=QUICK_START)
    return found(analyse(open_run(directory / "run")))


@pytest.fixture
def with_sleeper(tmp_path):
    (tmp_path / "job.py").write_text(SLEEPER)
    return lambda late: stragglers(tmp_path, 4, "job.py", late)


def test_the_rank_that_sleeps_before_each_allreduce_is_named(with_sleeper):
    [finding] = with_sleeper("2")
    assert (finding.rank, finding.evidence["pattern"]) == (2, "steady")
    assert finding.evidence["delay_ns"] == pytest.approx(30 * MS, rel=0.3)


def test_with_no_sleeper_nobody_is_named(with_sleeper):
    assert with_sleeper("nobody") == []


def test_a_rotating_sleeper_is_said_to_rotate(with_sleeper):
    [finding] = with_sleeper("rotating")
    assert (finding.rank, finding.evidence["pattern"], finding.evidence["ranks"]) == (None, "rotating", [0, 1, 2, 3])


def slow_input(job, steps):
    """The arguments for one of the benchmark's jobs."""
    plan = {"job": job, "device": "cpu", "ranks": 2, "steps": steps, "pinned": False, "on_cpu": 0, "sync_every": 0}
    plan |= {"fault": "input", "rank": 1, "size": 2, "first": 1, "last": steps, "every": 1, "turn_steps": 0}
    return FAULTS / f"{job}_job.py", json.dumps(plan)


@pytest.mark.thorough
def test_a_slow_data_loader_in_ddp_is_named_with_its_cause(tmp_path):
    torchrun = [bin_dir("openmpi") / "torchrun", "--standalone", "--nproc-per-node", 2]
    mpiprof("-o", "run", "--", *torchrun, *slow_input("ddp", 20), cwd=tmp_path)
    [finding] = found(analyse(open_run(tmp_path / "run")))
    assert (finding.rank, finding.cause) == (1, "input")


@pytest.mark.thorough
def test_a_slow_generator_under_keras_is_named_as_input(tmp_path):
    [finding] = stragglers(tmp_path, 2, installed("horovod") / "bin" / "python", *slow_input("keras", 60))
    assert (finding.rank, finding.cause, finding.evidence["frame"]["function"]) == (1, "input", "load")
