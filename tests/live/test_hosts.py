"""Two hosts that share the run directory and nothing else: their clocks are a minute apart."""

import pytest

from tests.live.rig import JOBS, Job
from tests.rigs.clusters import cluster
from tests.rigs.commands import MPIPROF
from tests.rigs.environments import bin_dir

pytestmark = pytest.mark.slow


def test_a_hang_on_another_host_is_explained_and_ended(tmp_path):
    options = ["-o", tmp_path / "run", "-H", "h1:1,h2:1", "--launcher-args", "-launcher ssh", "--hang-timeout", 1]
    command = [*MPIPROF, *options, "--scratch", tmp_path / "scratch", bin_dir("mpich") / "python"]
    with (
        cluster("with_hosts", needs="faketime", SKEW="-60") as hosts,
        hosts.start(*command, JOBS / "hangs.py", "stuck") as process,
    ):
        try:
            job = Job(process, tmp_path / "run")
            status = job.until_step(5)
            assert [(rank["host"], rank["step"]) for rank in status["ranks"]] == [("h1", 5), ("h2", 5)]
            said = job.wait(124)
        finally:
            process.terminate()
    assert "in MPI_Iallreduce no. 5; rank 1 never entered it and is in `load_batch`." in said
