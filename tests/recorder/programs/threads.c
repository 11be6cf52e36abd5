/* Threads that make MPI calls at once, each on a communicator of its own, with more requests than fit a chunk. */
#include <mpi.h>
#include <pthread.h>

#define THREADS 3
#define MESSAGES 1500

static void *exchange(void *comm) {
    static __thread MPI_Request requests[2 * MESSAGES];
    static __thread MPI_Status statuses[2 * MESSAGES];
    static __thread int sent[MESSAGES], received[MESSAGES];
    int rank;
    MPI_Comm_rank(*(MPI_Comm *)comm, &rank);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Irecv(&received[i], 1, MPI_INT, 1 - rank, 0, *(MPI_Comm *)comm, &requests[2 * i]);
        MPI_Isend(&sent[i], 1, MPI_INT, 1 - rank, 0, *(MPI_Comm *)comm, &requests[2 * i + 1]);
    }
    MPI_Waitall(2 * MESSAGES, requests, statuses);
    return NULL;
}

int main(void) {
    int provided;
    MPI_Comm comms[THREADS];
    pthread_t threads[THREADS];
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, exchange, &comms[i]);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    MPI_Finalize();
}
