#!/bin/bash
# sbatch launch/slurm-apptainer.sbatch IMAGE.sif train.py [its arguments]
# mpiprof is installed outside the image, and carries itself in.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=00:30:00
set -eu

image=$1
shift
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# pmix suits an image with Open MPI; MPICH needs pmi2.
exec mpiprof -- srun --mpi="${PMI:-pmix}" apptainer exec --nv "$image" python "$@"
