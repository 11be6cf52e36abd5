"""Records much and fast, until the file that the first argument names exists. Rank 0 counts the steps on stdout."""

import os
import sys
import time

from mpi4py import MPI

import mpiprof

world, steps, is_over = MPI.COMM_WORLD, 0, False
while not is_over:
    with mpiprof.step():
        for _ in range(500):
            with mpiprof.range("work"):
                pass
        time.sleep(0.005)
        is_over = world.bcast(os.path.exists(sys.argv[1]))
    steps += 1
    if world.rank == 0 and (is_over or steps % 20 == 0):
        print(steps, flush=True)
