/* Prints nanoseconds for each of: an 8-byte MPI_Allreduce, an NVTX push and pop, and two clock readings. */
#include <mpi.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <time.h>

#define CALLS 200000

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static void allreduce(void) {
    double out = 1, in;
    MPI_Allreduce(&out, &in, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static void range(void) {
    nvtxRangePushA("forward");
    nvtxRangePop();
}

static void clocks(void) {
    now_ns();
    now_ns();
}

/* A mean, so that the cost of changing chunks or flushing buffers is in it. */
static double mean_ns(void (*call)(void)) {
    for (int i = 0; i < CALLS / 100; i++) call();
    double start_ns = now_ns();
    for (int i = 0; i < CALLS; i++) call();
    return (now_ns() - start_ns) / CALLS;
}

int main(void) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double allreduce_ns = mean_ns(allreduce), range_ns = mean_ns(range), clocks_ns = mean_ns(clocks);
    if (rank == 0) printf("\nresult %.1f %.1f %.1f\n", allreduce_ns, range_ns, clocks_ns);
    MPI_Finalize();
}
