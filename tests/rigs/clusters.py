"""Keeps one of the rigs up for a test module, and runs commands inside it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest

from tests.rigs.commands import MPIPROF
from tests.rigs.environments import RIGS

_HOLD = "import json, os, sys; print(json.dumps([os.getpid(), dict(os.environ)]), flush=True); sys.stdin.read()"


@dataclass(frozen=True)
class Cluster:
    pid: int
    environment: dict

    def start(self, *command, env=None, cwd="/tmp"):
        entered = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "env", f"--chdir={cwd}"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*entered, *map(str, command)], env=self.environment | (env or {}), text=True, **pipes)

    def run(self, *command, status=0, **options):
        with self.start(*command, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=240)
            finally:
                process.terminate()
        assert status is None or process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def mpiprof(self, *arguments, **options):
        return self.run(*MPIPROF, *arguments, **options)


@contextlib.contextmanager
def cluster(rig, needs, **environment):
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode:
        pytest.skip(f"{rig} needs root, to make namespaces")
    if not shutil.which(needs):
        pytest.skip(f"{rig} needs {needs}: run scripts/install-test-part system")
    command = [RIGS / rig, sys.executable, "-c", _HOLD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment) as rig:
        yield Cluster(*json.loads(rig.stdout.readline()))
