"""A data-parallel loop in mpi4py, with the NVTX ranges that its author might have written."""

import numpy as np
import nvtx
from mpi4py import MPI
from workload import Workload

world = MPI.COMM_WORLD
work = Workload(world.rank)
gradients = np.zeros(20_000)
world.Barrier()
for _ in range(work.steps):
    with nvtx.annotate("step"):
        with nvtx.annotate("load_batch"):
            work.load()
        with nvtx.annotate("model"):
            work.compute()
            work.misbehave()
        world.Allreduce(MPI.IN_PLACE, gradients)
work.finish()
