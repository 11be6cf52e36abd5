"""mpi4py's own tests, which make every call in every form, give the same results under mpiprof."""

import os
import re
import subprocess
import sys
import tarfile

import mpi4py
import pytest

from tests.rigs.commands import MPIPROF
from tests.rigs.environments import bin_dir

pytestmark = [pytest.mark.slow, pytest.mark.thorough, pytest.mark.timeout(1800)]
# These start other jobs, or need fault tolerance.
LEFT_OUT = ("spawn", "dynproc", "util_pool", "ulfm")


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mpi4py")
    download = ["download", "--quiet", "--no-deps", "--no-binary", "mpi4py", f"mpi4py=={mpi4py.__version__}"]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=directory, check=True)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
        archive.extractall(directory, filter="data")
    return next(directory.glob("*/test/main.py"))


def test_results_are_the_same(suite, mpi, tmp_path):
    line = [bin_dir(mpi) / "mpiexec", "-n", "2", bin_dir(mpi) / "python", suite, *(f"-x{name}" for name in LEFT_OUT)]
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

    def results(*prefix):
        done = subprocess.run([*prefix, *line], capture_output=True, text=True, env=os.environ | as_root, cwd=tmp_path)
        assert "could not be read" not in done.stderr
        return done.returncode, sorted(re.findall(r"Ran \d+ tests|^(?:OK|FAILED|ERROR:|FAIL:).*", done.stderr, re.M))

    plain = results()
    assert any(re.match(r"Ran \d{3,} tests", line) for line in plain[1])
    assert results(*MPIPROF, "-o", tmp_path / "run", "--") == plain
