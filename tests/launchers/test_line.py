import shlex

import pytest

from mpiprof.errors import MpiprofError
from mpiprof.launchers import horovodrun, hydra, openmpi, srun, torchrun
from mpiprof.launchers.base import words_of
from mpiprof.launchers.line import connection_options, size_of, split_line


@pytest.mark.parametrize(
    ("module", "options", "program", "size"),
    [
        (
            openmpi,
            "--allow-run-as-root --bind-to socket -np 2 -x CUDA_VISIBLE_DEVICES=0,1 --mca btl ^openib",
            "numactl -N 0 -m 0 python vgg.py --layers 16 -b 32",
            2,
        ),
        (hydra, "-genv A 1 -genv B=2 -l -ppn 2 -n 4", "./solver -n 9", 4),
        (srun, "-N2 -n8 --gpus-per-task=1 -K -p gpu --cpu_bind cores -lu", "python x.py", 8),
        (torchrun, "--standalone --nproc_per_node 2 -m", "train --nnodes 3", 2),
        (torchrun, "--nproc-per-node=gpu", "train.py", None),
        (horovodrun, "-np 4 -H a:2,b:2 --gloo --mpi-args='-x A'", "python x.py -- y", 4),
        (openmpi, "--brand-new --other=1 -np 3", "prog", 3),
    ],
)
def test_options_end_where_the_launcher_ends_them(module, options, program, size):
    [segment] = split_line(module.KIND, shlex.split(f"{options} {program}"))
    assert (words_of(segment.options), segment.program) == (shlex.split(options), shlex.split(program))
    assert size_of(module.KIND.syntax, segment.options) == size


def test_colons_separate_programs():
    segments = split_line(openmpi.KIND, shlex.split("-np 1 a x : -np 2 b"))
    assert [segment.program for segment in segments] == [["a", "x"], ["b"]]


def test_an_unknown_option_asks_for_a_mark():
    with pytest.raises(MpiprofError, match="Put -- before the program"):
        split_line(openmpi.KIND, shlex.split("-np 2 --brand-new value prog -v"))
    [segment] = split_line(openmpi.KIND, shlex.split("-np 2 --brand-new value -- prog -v"))
    assert (words_of(segment.options), segment.program) == (["-np", "2", "--brand-new", "value"], ["prog", "-v"])


def test_own_launches_keep_only_how_to_reach_the_hosts():
    line = "-np 8 -H a:8 --map-by ppr:4:node -x TOKEN=s -x UCX_TLS=rc --mca btl tcp --mca rmaps_base_x 1 --prefix /o p"
    [segment] = split_line(openmpi.KIND, line.split())
    assert (
        " ".join(connection_options(openmpi.KIND.syntax, segment.options)) == "-x UCX_TLS=rc --mca btl tcp --prefix /o"
    )
