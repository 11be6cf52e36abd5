"""What every check gives, and how one tries something that may crash or hang."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from typing import Literal

import msgspec

_TRIAL_S = 120
_GRACE_S = 10
_TAIL_CHARACTERS = 400


class Check(msgspec.Struct, frozen=True):
    """A `problem` stops profiling, a `warning` slows or limits it, and a `note` is of something absent."""

    name: str
    status: Literal["ok", "note", "warning", "problem"]
    message: str
    remedy: str | None = None


def attempt(command: list[str], environment: Mapping[str, str] | None = None) -> tuple[bool, str]:
    """Whether the command succeeded, and all that it printed."""
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return False, f"{command[0]}: {error.strerror}"
    try:
        output = process.communicate(timeout=_TRIAL_S)[0]
    except subprocess.TimeoutExpired:
        process.terminate()  # First, so that a launcher can end its ranks.
        try:
            process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            process.kill()
        return False, f"it had not ended after {_TRIAL_S} s"
    return process.returncode == 0, output


def tail(output: str) -> str:
    return " ".join(word for word in output.split() if word.strip("-"))[-_TAIL_CHARACTERS:]
