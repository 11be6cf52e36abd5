"""Open MPI 4 and 5."""

import os
import re

from mpiprof.launchers.base import Launch, Placement

NAME = "Open MPI"
VERSION = re.compile(r"\((?:Open MPI|OpenRTE|IBM Spectrum MPI)\) (\S+)")
_BINDING = re.compile(r"bind|rankfile|cpu-?(set|list)|pe(-list)?=|cpus-per", re.IGNORECASE)


def launch(path: str, placement: Placement) -> Launch:
    own = placement.own_arguments
    settings = [name for name in os.environ if name.startswith(("OMPI_MCA_", "PRTE_MCA_"))]
    binds_cpus = any(_BINDING.search(word) for word in [*own, *settings])
    words = [path, "-np", str(placement.size)]
    if os.geteuid() == 0 and "--allow-run-as-root" not in own:
        words.append("--allow-run-as-root")
    if not any("oversubscribe" in word.lower() for word in own):
        words.append("--oversubscribe")
    if not binds_cpus:
        words += ["--bind-to", "none"]  # By default one or two ranks get one core each.
    for name in placement.forwarded:
        words += ["-x", name]
    environment = {}
    if placement.size > len(os.sched_getaffinity(0)) and "OMPI_MCA_mpi_yield_when_idle" not in os.environ:
        environment["OMPI_MCA_mpi_yield_when_idle"] = "1"  # Or waiting ranks starve the working ones.
    return Launch([*words, *own], environment, binds_cpus)
