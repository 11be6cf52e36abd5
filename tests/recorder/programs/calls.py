"""The calls of calls.c. mpi4py makes them in their large-count forms."""

import sys

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank = world.rank
following, previous = (rank + 1) % 3, (rank + 2) % 3
out, into = np.ones(64), np.zeros(64)

MPI.Attach_buffer(bytearray(4096))
if rank == 0:
    world.Send(out[:1], 1, 10)
    world.Ssend(out[:2], 1, 11)
    world.Bsend(out[:3], 1, 12)
    world.Send(out[:4], 1, 13)
    world.Send(out[:5], MPI.PROC_NULL, 14)
elif rank == 1:
    world.Recv(into)
    world.Recv(into, 0, 11, MPI.Status())
    world.Recv(into, 0, 12)
    world.Mprobe(tag=13).Recv(into)
world.Sendrecv(out[: 6 + rank], following, 15, into, MPI.ANY_SOURCE, 15)

pair = [world.Irecv(into, tag=20), world.Isend(out[: 10 + rank], following, 20)]
MPI.Request.Waitany(pair)
MPI.Request.Waitany(pair)
pair = [world.Recv_init(into, previous, 21), world.Send_init(out[:2], following, 21)]
for _ in range(2):
    MPI.Prequest.Startall(pair)
    MPI.Request.Waitall(pair)
for request in pair:
    request.Free()
request = world.Irecv(into, previous, 99)
for _ in range(500):
    request.Test()
    world.Iprobe(previous, 99)
request.Cancel()
request.Wait()

counts, places = [1, 2, 3], [0, 8, 16]
world.Bcast(out[:5], 2)
world.Allreduce(out[:4], into[:4])
assert into[0] == 3
world.Reduce(out[:3], into[:3], MPI.MAX, 1)
into[:] = 0
world.Gatherv(*([out[: rank + 1], None] if rank else [MPI.IN_PLACE, [into, (counts, places)]]), 0)
assert rank or list(into.nonzero()[0]) == [8, 9, 16, 17, 18]
world.Scatter(out[:6], into[:2], 0)
world.Alltoall(out[:6], into[:6])
into[:] = 0
world.Ialltoallv([out, (counts, places)], [into, ([rank + 1] * 3, places)]).Wait()
assert into.sum() == 3 * (rank + 1)
world.Reduce_scatter(out[:6], into[: rank + 1], counts)

part = world.Split(rank == 1, -rank)
copy = part.Dup()
copy.Bcast(out[:7], 0)
copy.Free()
between = part.Create_intercomm(0, world, 2 if rank == 1 else 1, 7)
if rank == 1:
    between.Send(out[:9], 1, 30)
if rank == 0:
    between.Recv(into[:9], 0, 30)
world.Create_cart([3], [True]).Neighbor_alltoallv([out, ([2, 2], [0, 8])], [into, ([2, 2], [0, 8])])

window = MPI.Win.Allocate(512, 8, comm=world)
window.Fence()
window.Put(out[:4], following)
window.Fence()
window.Free()
file = MPI.File.Open(world, sys.argv[1], MPI.MODE_CREATE | MPI.MODE_WRONLY)
file.Write_at_all(rank * 64, out[:8])
file.Close()

try:
    world.Send(out[:1], 77)
except MPI.Exception:
    world.Barrier()
