from pathlib import Path

from mpiprof.trace.tables import Trace


def interpret(trace: Trace, rank_dir: Path) -> Trace:
    return trace
