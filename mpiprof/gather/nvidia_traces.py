from pathlib import Path

from mpiprof.trace.tables import Trace


def read(rank_dir: Path) -> Trace:
    return Trace()
