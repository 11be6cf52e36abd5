"""Some quick iterations, then the kind of trouble that the first argument names."""

import ctypes
import os
import signal
import sys
import time

import numpy as np
from mpi4py import MPI

import mpiprof

kind, world = sys.argv[1], MPI.COMM_WORLD
rank, data = world.rank, np.ones(8)


def read_shard():
    # With the GIL held, and under handlers that would show any signal.
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGWINCH, signal.SIGPROF, signal.SIGRTMIN):
        signal.signal(number, lambda *_: None)
    ctypes.PyDLL(None).sleep(600)
    os._exit(77)


def write_checkpoint(path):
    with open(path, "wb", buffering=0) as file:
        while not os.path.exists(path + ".done"):
            file.write(bytes(20_000))
            time.sleep(0.5)


def politely(request):
    """A blocking call would spin, and the tests share their cores."""
    while not request.Test():
        time.sleep(0.01)


for step in range(1, 9):
    with mpiprof.step():
        time.sleep(0.02)
        if kind in ("missing", "stuck") and step == 5 and rank == 1:
            with mpiprof.range("load_batch"):
                read_shard()
        if kind == "stopped" and step == 5 and rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        if kind == "cycle" and step == 5:
            politely(world.Irecv(data, source=(rank + 1) % world.size, tag=7))
        if kind == "mismatch" and step == 5 and rank == 1:
            politely(world.Ibarrier())
        if kind == "checkpoint" and step == 5 and rank == 1:
            write_checkpoint(sys.argv[2])
        while kind == "first step" and rank == 1 and not os.path.exists(sys.argv[2] + ".done"):
            time.sleep(0.1)
        if kind == "missing":
            world.Allreduce(MPI.IN_PLACE, data)
        else:
            politely(world.Iallreduce(MPI.IN_PLACE, data))
