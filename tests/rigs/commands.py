"""Runs the real command line, and Perfetto's own parser."""

import json
import os
import subprocess
import sys

from tests.rigs.environments import RIGS, installed

MPIPROF = [sys.executable, "-m", "mpiprof"]
PARSER_COMPLAINTS = "select name, value from stats where severity in ('error', 'data_loss') and value > 0"


def mpiprof(*arguments, status=0, env=None, timeout=240, **options):
    """Runs mpiprof and checks its exit status, unless `status` is None. `env` adds to the environment."""
    result = subprocess.run(
        [*MPIPROF, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=timeout,
        **options,
    )
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def perfetto(trace, *queries):
    """The rows of each query. Fails if the parser complained of the trace or lost any of it."""
    result = subprocess.run(
        [RIGS / "perfetto_sql", trace, PARSER_COMPLAINTS, *queries],
        capture_output=True,
        text=True,
        env={**os.environ, "PERFETTO_HOME": str(installed("perfetto"))},
    )
    assert result.returncode == 0, result.stderr
    complaints, *answers = map(json.loads, result.stdout.split("\n")[:-1])
    assert complaints == []
    return answers
