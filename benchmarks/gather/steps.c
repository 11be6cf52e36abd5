/* As many events as the argument says: steps of a thousand, half of them ranges and half allreduces. */
#include <mpi.h>
#include <nvtx3/nvToolsExt.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    double value = 0;
    MPI_Init(&argc, &argv);
    for (long step = 0; step < atol(argv[1]) / 1000; step++) {
        nvtxRangePushA("step");
        for (int layer = 0; layer < 500; layer++) {
            nvtxRangePushA("layer");
            nvtxRangePop();
            MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        }
        nvtxRangePop();
    }
    MPI_Finalize();
}
