/* A known sequence of calls on three ranks. calls.py makes the same ones. It checks its own results. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>

static int rank, next, previous;
static double out[64], in[64];

static void messages(void) {
    static char attached[4096];
    MPI_Buffer_attach(attached, sizeof attached);
    if (rank == 0) {
        MPI_Send(out, 1, MPI_DOUBLE, 1, 10, MPI_COMM_WORLD);
        MPI_Ssend(out, 2, MPI_DOUBLE, 1, 11, MPI_COMM_WORLD);
        MPI_Bsend(out, 3, MPI_DOUBLE, 1, 12, MPI_COMM_WORLD);
        MPI_Send(out, 4, MPI_DOUBLE, 1, 13, MPI_COMM_WORLD);
        MPI_Send(out, 5, MPI_DOUBLE, MPI_PROC_NULL, 14, MPI_COMM_WORLD);
    } else if (rank == 1) {
        MPI_Status status;
        MPI_Message message;
        MPI_Recv(in, 64, MPI_DOUBLE, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(in, 64, MPI_DOUBLE, 0, 11, MPI_COMM_WORLD, &status);
        assert(status.MPI_TAG == 11);
        MPI_Recv(in, 64, MPI_DOUBLE, 0, 12, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Mprobe(MPI_ANY_SOURCE, 13, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(in, 64, MPI_DOUBLE, &message, MPI_STATUS_IGNORE);
    }
    MPI_Sendrecv(out, 6 + rank, MPI_DOUBLE, next, 15, in, 64, MPI_DOUBLE, MPI_ANY_SOURCE, 15, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
}

static void requests(void) {
    MPI_Request pair[2];
    MPI_Status statuses[2];
    int index;
    MPI_Irecv(in, 64, MPI_DOUBLE, MPI_ANY_SOURCE, 20, MPI_COMM_WORLD, &pair[0]);
    MPI_Isend(out, 10 + rank, MPI_DOUBLE, next, 20, MPI_COMM_WORLD, &pair[1]);
    MPI_Waitany(2, pair, &index, MPI_STATUS_IGNORE);
    MPI_Waitany(2, pair, &index, MPI_STATUS_IGNORE);

    MPI_Recv_init(in, 64, MPI_DOUBLE, previous, 21, MPI_COMM_WORLD, &pair[0]);
    MPI_Send_init(out, 2, MPI_DOUBLE, next, 21, MPI_COMM_WORLD, &pair[1]);
    for (int round = 0; round < 2; round++) {
        MPI_Startall(2, pair);
        MPI_Waitall(2, pair, statuses);
        assert(statuses[0].MPI_SOURCE == previous);
    }
    MPI_Request_free(&pair[0]);
    MPI_Request_free(&pair[1]);

    int done;
    MPI_Irecv(in, 1, MPI_DOUBLE, previous, 99, MPI_COMM_WORLD, &pair[0]);
    for (int poll = 0; poll < 500; poll++) {
        MPI_Test(&pair[0], &done, MPI_STATUS_IGNORE);
        MPI_Iprobe(previous, 99, MPI_COMM_WORLD, &done, MPI_STATUS_IGNORE);
    }
    MPI_Cancel(&pair[0]);
    MPI_Wait(&pair[0], MPI_STATUS_IGNORE);
}

static void collectives(void) {
    int counts[] = {1, 2, 3}, places[] = {0, 8, 16}, own[] = {rank + 1, rank + 1, rank + 1};
    MPI_Request request;
    MPI_Bcast(out, 5, MPI_DOUBLE, 2, MPI_COMM_WORLD);
    MPI_Allreduce(out, in, 4, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    assert(in[0] == 3);
    MPI_Reduce(out, in, 3, MPI_DOUBLE, MPI_MAX, 1, MPI_COMM_WORLD);
    /* What MPI ignores need not be valid. */
    if (rank == 0)
        MPI_Gatherv(MPI_IN_PLACE, -1, MPI_DATATYPE_NULL, in, counts, places, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    else
        MPI_Gatherv(out, rank + 1, MPI_DOUBLE, NULL, NULL, NULL, MPI_DATATYPE_NULL, 0, MPI_COMM_WORLD);
    MPI_Scatter(out, 2, MPI_DOUBLE, in, 2, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    MPI_Alltoall(out, 2, MPI_DOUBLE, in, 2, MPI_DOUBLE, MPI_COMM_WORLD);
    MPI_Ialltoallv(out, counts, places, MPI_DOUBLE, in, own, places, MPI_DOUBLE, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Reduce_scatter(out, in, counts, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static void communicators(void) {
    MPI_Comm part, copy, between, ring;
    MPI_Comm_split(MPI_COMM_WORLD, rank == 1, -rank, &part);
    MPI_Comm_dup(part, &copy);
    MPI_Bcast(out, 7, MPI_DOUBLE, 0, copy);
    MPI_Comm_free(&copy);
    MPI_Intercomm_create(part, 0, MPI_COMM_WORLD, rank == 1 ? 2 : 1, 7, &between);
    if (rank == 1) MPI_Send(out, 9, MPI_DOUBLE, 1, 30, between);
    if (rank == 0) MPI_Recv(in, 9, MPI_DOUBLE, 0, 30, between, MPI_STATUS_IGNORE);
    MPI_Cart_create(MPI_COMM_WORLD, 1, (int[]){3}, (int[]){1}, 0, &ring);
    MPI_Neighbor_alltoallv(out, (int[]){2, 2}, (int[]){0, 8}, MPI_DOUBLE, in, (int[]){2, 2}, (int[]){0, 8}, MPI_DOUBLE,
                           ring);
}

static void windows_and_files(const char *path) {
    MPI_Win window;
    MPI_File file;
    void *memory;
    MPI_Win_allocate(512, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
    MPI_Win_fence(0, window);
    MPI_Put(out, 4, MPI_DOUBLE, next, 0, 4, MPI_DOUBLE, window);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    MPI_File_open(MPI_COMM_WORLD, path, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_File_write_at_all(file, rank * 64, out, 8, MPI_DOUBLE, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
}

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    next = (rank + 1) % 3, previous = (rank + 2) % 3;
    for (int i = 0; i < 64; i++) out[i] = 1;
    messages();
    requests();
    collectives();
    communicators();
    windows_and_files(argv[1]);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    assert(MPI_Send(out, 1, MPI_DOUBLE, 77, 0, MPI_COMM_WORLD) != MPI_SUCCESS);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
}
