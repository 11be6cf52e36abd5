"""Hydra, the launcher of MPICH, Intel MPI and MVAPICH. It forwards the whole environment by itself."""

import os
import re

from mpiprof.launchers.base import Launch, Placement

NAME = "MPICH"
VERSION = re.compile(r"(?:HYDRA build details:\s+Version:|Intel\(R\) MPI Library.*Version)\s+(\S+)")


def launch(path: str, placement: Placement) -> Launch:
    own = placement.own_arguments
    binds_cpus = any("bind" in word for word in own) or any(
        name in os.environ for name in ("HYDRA_BINDING", "I_MPI_PIN_DOMAIN", "I_MPI_PIN_PROCESSOR_LIST")
    )
    return Launch([path, *own, "-np", str(placement.size)], binds_cpus=binds_cpus)
