"""One rank of doctor's trial job. It runs in the user's Python, which may be as old as 3.8."""

if __name__ == "__main__":
    from mpi4py import MPI

    import mpiprof

    world = MPI.COMM_WORLD
    with mpiprof.step():
        total = world.allreduce(world.rank + 1)
        world.Barrier()
    if world.rank == 0:
        vendor, version = MPI.get_vendor()
        print(f"trial: size {world.size}, sum {total}, {vendor} {'.'.join(map(str, version))}", flush=True)
