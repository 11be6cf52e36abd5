#!/bin/bash
# qsub -v SCRIPT=train.py launch/pbs.sh
#PBS -l select=2:ncpus=32:ngpus=4:mpiprocs=4
#PBS -l walltime=00:30:00
#PBS -j oe
#PBS -V
set -eu

cd "$PBS_O_WORKDIR"
# The number of ranks and their hosts come from $PBS_NODEFILE. The run appears as mpiprof-train-JOBID.
exec mpiprof "$SCRIPT"
