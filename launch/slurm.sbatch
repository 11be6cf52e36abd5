#!/bin/bash
# sbatch launch/slurm.sbatch train.py [its arguments]
# Activate the job's environment first. The run appears as mpiprof-train-JOBID in the directory of the submission.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=00:30:00
set -eu

# srun does not inherit this from sbatch.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# The number of ranks and their hosts come from the allocation. If the time limit ends the job, `mpiprof gather RUN`
# on the login node completes the run.
exec mpiprof --launcher srun "$@"
