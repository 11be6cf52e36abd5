"""Four PyTorch ranks submit the same six tensors, each in an order of its own. Rank 2 is 30 ms late."""

import os
import time

import horovod.torch as hvd
import torch
from mpi4py import MPI

import mpiprof

STEPS, TENSORS = 20, 6

hvd.init(process_sets="dynamic")
rank = hvd.rank()
for _ in range(STEPS):
    with mpiprof.step():
        time.sleep(0.03 * (rank == 2))
        order = [(index * (-1) ** rank + rank) % TENSORS for index in range(TENSORS)]
        handles = [hvd.allreduce_async(torch.ones(index + 1), name=f"t{index}", op=hvd.Sum) for index in order]
        assert all(hvd.synchronize(handle)[0] == 4 for handle in handles)

# Horovod gives the second set the number that the first had.
for members in ([0, 1], [1, 2]):
    pair = hvd.add_process_set(members)
    if pair.included():
        hvd.broadcast(torch.ones(2), root_rank=1, name='a "pair" {}', process_set=pair)
    hvd.barrier()
    hvd.remove_process_set(pair)

assert MPI.COMM_WORLD.allreduce(1) == 4
flags = bytearray(8)
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, [flags, MPI.INT64_T], MPI.BAND)
if rank == 3:
    hvd.allreduce_async(torch.ones(1), name="lonely")
hvd.barrier()
hvd.shutdown()

# Two Horovod jobs side by side, which both number their ranks 0 and 1.
del os.environ["HOROVOD_TIMELINE"]
hvd.init(comm=MPI.COMM_WORLD.Split(rank % 2))
hvd.broadcast(torch.ones(3), root_rank=1, name="half")
