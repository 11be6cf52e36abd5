"""Every rank works for 20 ms a step, but the last of several for 100 ms. With --fail-at N, a job of N ranks fails."""

import sys
import time

from mpi4py import MPI

import mpiprof

world = MPI.COMM_WORLD
print("arguments:", sys.argv[1:], flush=True)
if sys.argv[1:] == ["--fail-at", str(world.size)]:
    sys.exit(7)
for _ in range(10):
    with mpiprof.step():
        time.sleep(0.1 if 0 < world.rank == world.size - 1 else 0.02)
        world.Barrier()
