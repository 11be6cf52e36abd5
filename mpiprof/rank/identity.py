"""Which rank this process is, from the variables that its launcher set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Identity:
    rank: int
    size: int
    local_rank: int
    local_size: int
    rank_variable: str | None = None


_FAMILIES = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
]


def identify(environment: Mapping[str, str]) -> Identity | None:
    for names in _FAMILIES:
        values = [environment.get(name, "") for name in names]
        if all(value.isdecimal() for value in values):
            rank, size, local_rank, local_size = map(int, values)
            return Identity(rank, size, local_rank, local_size, names[0])
    return None
