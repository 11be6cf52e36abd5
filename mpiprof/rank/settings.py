"""What a supervisor is told. It travels in arguments, since no two launchers forward the environment alike."""

from __future__ import annotations

import base64
import json
import sys
import zlib
from pathlib import Path

import msgspec

_WORD_LENGTH = 1000  # Launchers limit the length of one argument.
DEFAULT_MAX_BYTES = 2**29


class Settings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    command: list[str]
    run_dir: str
    environment: dict[str, str] = {}
    gpus: list[str] | None = None
    gpus_per_rank: int | None = None
    bind_gpu: str | None = None  # None where the user gave no such option, so that others' binding is left alone
    bind_cpu: str = "auto"
    tracer: str = "auto"
    steps: tuple[int, int] | None = None
    trace_ranks: list[int] | None = None
    metrics: list[str] = []
    capture_on_slow: float | None = None
    max_bytes: int = DEFAULT_MAX_BYTES  # of this rank's records and samples


def supervisor_command(settings: Settings) -> list[str]:
    """Letters and digits only: launchers would split the job's own words at `:`, or read their options in them."""
    packed = base64.b32encode(zlib.compress(json.dumps(msgspec.to_builtins(settings)).encode())).decode().rstrip("=")
    words = [packed[start : start + _WORD_LENGTH] for start in range(0, len(packed), _WORD_LENGTH)]
    return [sys.executable, str(Path(__file__).with_name("__main__.py")), *words]


def decode(words: list[str]) -> Settings:
    packed = "".join(words)
    return msgspec.convert(json.loads(zlib.decompress(base64.b32decode(packed + "=" * (-len(packed) % 8)))), Settings)
