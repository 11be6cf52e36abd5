"""What every launcher is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Placement:
    """How many ranks, and where."""

    size: int
    forwarded: list[str] = field(default_factory=list)  # names of variables that ranks on other hosts need
    own_arguments: list[str] = field(default_factory=list)  # the user's, for the launcher


@dataclass(frozen=True)
class Launch:
    """The launcher's part of a command line; the program follows it."""

    words: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    binds_cpus: bool = False  # whether the user has asked the launcher to


@dataclass(frozen=True)
class Launcher:
    name: str
    path: str
    version: str
    launch: Callable[[str, Placement], Launch]
