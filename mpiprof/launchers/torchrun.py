"""PyTorch's torchrun, which starts the ranks of its own host alone."""

import shutil
from pathlib import Path

from mpiprof.errors import MpiprofError
from mpiprof.launchers.base import Kind, Launcher, Option, Placement, Syntax, words_of
from mpiprof.launchers.hosts import is_this_host


def _place(launcher: Launcher, placement: Placement) -> list[str]:
    if not all(is_this_host(host.name) for host in placement.hosts):
        raise MpiprofError(
            "torchrun cannot reach other hosts.",
            "On each of them run `mpiprof -o RUN -- torchrun --nnodes ...`, with RUN on a shared disk.",
        )
    own = placement.own_arguments
    meets_others = any(word.startswith(("--rdzv", "--master", "--nnodes", "--standalone")) for word in own)
    return [f"--nproc-per-node={placement.size}", *([] if meets_others else ["--standalone"]), "--no-python", *own]


def _adapt(launcher: Launcher, options: list[Option], program: list[str]) -> tuple[list[str], list[str]]:
    """torchrun would put its Python before the script. The supervisor does so in its place."""
    names = {option.name for option in options}
    if "no-python" in names:
        return words_of(options), program
    kept = words_of([option for option in options if option.name not in ("m", "module", "run-path")])
    python = shutil.which("python", path=Path(launcher.path).parent) or "python3"
    return [*kept, "--no-python"], [python, "-u", *(["-m"] if names & {"m", "module"} else []), *program]


def spans_hosts(options: list[Option]) -> bool:
    return any(option.name == "nnodes" and option.values not in (("1",), ("1:1",)) for option in options)


KIND = Kind(
    name="torchrun",
    programs=("torchrun",),
    family="torchrun",
    syntax=Syntax(
        switches="standalone m module no-python run-path virtual-local-rank",
        valued="nnodes rdzv-backend rdzv-endpoint rdzv-id rdzv-conf max-restarts monitor-interval start-method "
        "event-log-handler role log-dir r redirects t tee local-ranks-filter duplicate-stdout-filters "
        "duplicate-stderr-filters node-rank master-addr master-port local-addr logs-specs numa-binding "
        "signals-to-handle shutdown-timeout",
        size="nproc-per-node",
    ),
    place=_place,
    adapt=_adapt,
    binds_cpus=lambda options: any(word.startswith("--numa") for word in options),
)
