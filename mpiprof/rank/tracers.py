from pathlib import Path

from mpiprof.rank.identity import Identity
from mpiprof.rank.settings import Settings


def under_tracer(
    settings: Settings, identity: Identity, rank_dir: Path, command: list[str], environment: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    return command, environment


def command_status(rank_dir: Path, status: int) -> int:
    return status
