import argparse
import sys
from pathlib import Path

EXAMPLES = "  mpiprof gather RUN    after a crash, or while the job still runs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run directory")


def execute(arguments: argparse.Namespace) -> int:
    from mpiprof.gather.gather import gather
    from mpiprof.gather.outputs import write_outputs

    print(write_outputs(gather(arguments.run)), file=sys.stderr)
    return 0
