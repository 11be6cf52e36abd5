"""Steps with an allreduce. The argument, if any, is what the last rank does in the fifth."""

import pathlib
import sys
import time

from mpi4py import MPI

import mpiprof

world = MPI.COMM_WORLD
for step in range(1, 11):
    with mpiprof.range("step"):
        if step == 5 and world.rank == world.size - 1 and sys.argv[1:]:
            if sys.argv[1] == "raise":
                raise ValueError("bad batch")
            pathlib.Path(sys.argv[1]).touch()
            time.sleep(600)
        world.Allreduce(MPI.IN_PLACE, [bytearray(8), MPI.LONG])
