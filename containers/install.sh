#!/bin/bash
# install.sh cpu|cuda SOURCE: puts TensorFlow, Horovod, Open MPI and the mpiprof in SOURCE into /opt/venv, on Debian 12
# or Ubuntu 22.04. TensorFlow 2.15 is the last that Horovod builds against, and was itself built for CUDA 12.2.
set -euo pipefail
flavour=$1
source=$2

export DEBIAN_FRONTEND=noninteractive
apt-get update
apt-get install -y --no-install-recommends \
  build-essential ca-certificates libopenmpi-dev numactl openmpi-bin openssh-client python3-dev python3-venv
rm -rf /var/lib/apt/lists/*

python3 -m venv /opt/venv
export PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
if [ "$flavour" = cuda ]; then
  tensorflow="tensorflow==2.15.1"
  export HOROVOD_GPU_OPERATIONS=NCCL
else
  tensorflow="tensorflow-cpu==2.15.1"
fi
pip install "$tensorflow" "cmake<4" "setuptools<70" wheel cffi cloudpickle packaging pyyaml "$source"
HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1 HOROVOD_WITH_MPI=1 HOROVOD_WITH_GLOO=1 \
  MAKEFLAGS="-j$(nproc)" pip install --no-build-isolation --no-deps horovod==0.28.1
mpiprof --version
