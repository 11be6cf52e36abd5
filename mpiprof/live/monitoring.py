"""A running job's figures for other tools: RUN/metrics.prom for Prometheus, and scalars for TensorBoard."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Iterator, Mapping

from mpiprof.analysis.report import CLEAR, FOUND, UNKNOWN
from mpiprof.live.alerts import LiveVerdict
from mpiprof.live.pace import Pace
from mpiprof.rundir.files import replacing, with_parent
from mpiprof.rundir.paths import RunDir

_POINTS_A_DOUBLING = 500  # of the run's length, so that a week's scalars stay small
_CRC32C = 0x82F63B78

Sample = tuple[Mapping[str, object], float]


def write_metrics(run_dir: RunDir, is_running: bool, ranks: int, pace: Pace | None, verdict: LiveVerdict) -> None:
    """What is not known is left out."""

    def one(value: float | None) -> list[Sample]:
        return [] if value is None else [({}, value)]

    named = [({"kind": f.kind, "rank": f.rank, "cause": f.cause}, f.cost_fraction) for f in verdict.findings]
    distinct = list({str(labels): (labels, cost) for labels, cost in reversed(named)}.values())
    gauges: dict[str, tuple[str, list[Sample]]] = {
        "running": ("1 until the job has ended.", one(is_running)),
        "updated_timestamp_seconds": ("When this was written.", one(round(time.time()))),
        "ranks": ("Ranks that have been heard from.", one(ranks)),
        "step": ("The last step that has ended.", one(pace.step if pace else None)),
        "step_seconds": ("The time of a recent step.", one(pace.step_ns / 1e9 if pace else None)),
        "waiting_ratio": ("The share of a step that ranks wait for others.", one(pace.waiting_share if pace else None)),
        "slowest_rank": ("The rank that has lately had most to do.", one(pace.slowest_rank if pace else None)),
        "slowest_rank_lead_ratio": ("Its extra work, as a share of a step.", one(pace.lead_share if pace else None)),
        "verdict": (
            "1 for the state of the verdict.",
            [({"state": state}, state == verdict.verdict_state) for state in (FOUND, CLEAR, UNKNOWN)],
        ),
        "findings": ("Findings that are open.", one(len(verdict.findings))),
        "finding": ("1 for each of them.", [(labels, 1) for labels, _ in distinct]),
        "finding_cost_ratio": ("What a fix would save.", [(labels, c) for labels, c in distinct if c is not None]),
    }
    run = os.fsencode(run_dir.path.absolute().name).decode(errors="replace")
    with replacing(run_dir.metrics) as partial:
        partial.write_text("".join(_lines(gauges, run)), encoding="utf-8")


def _lines(gauges: dict[str, tuple[str, list[Sample]]], run: str) -> Iterator[str]:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})
    for name, (meaning, samples) in gauges.items():
        if samples:
            yield f"# HELP mpiprof_{name} {meaning}\n# TYPE mpiprof_{name} gauge\n"
        for labels, value in samples:
            known = ((key, str(text)) for key, text in {"run": run, **labels}.items() if text is not None)
            pairs = ",".join(f'{key}="{text.translate(escapes)}"' for key, text in known)
            yield f"mpiprof_{name}{{{pairs}}} {float(value):.12g}\n"


class Scalars:
    """TensorBoard's own writer would bring NumPy and gRPC into a process that has to stay small."""

    def __init__(self, run_dir: RunDir) -> None:
        self._path, self._began_s, self._due_s = run_dir.scalars(int(time.time())), time.monotonic(), 0.0
        self._waiting = [_event(0, _field(3, b"brain.Event:2"))]
        self._last_step = self._earlier_steps = 0
        self._has_folder = False

    def add(self, pace: Pace) -> None:
        if pace.step < self._last_step:  # After a restart.
            self._earlier_steps += self._last_step
        self._last_step, now_s = pace.step, time.monotonic()
        if now_s < self._due_s:
            return
        self._due_s = now_s + (now_s - self._began_s) / _POINTS_A_DOUBLING
        values = {
            "mpiprof/step_time_ms": pace.step_ns / 1e6,
            "mpiprof/waiting_fraction": pace.waiting_share,
            "mpiprof/slowest_rank": pace.slowest_rank,
        }
        fields = (_field(1, tag.encode()) + b"\x15" + struct.pack("<f", value) for tag, value in values.items())
        self._waiting.append(_event(self._earlier_steps + pace.step, _field(5, b"".join(_field(1, f) for f in fields))))

    def flush(self) -> None:
        if self._last_step and self._waiting:
            events, self._waiting = self._waiting, []
            path, self._has_folder = self._path if self._has_folder else with_parent(self._path), True
            with path.open("ab") as file:
                file.write(b"".join(events))


def _event(step: int, content: bytes) -> bytes:
    """A tensorflow.Event, as a record of a TFRecord file."""
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
    length = struct.pack("<Q", len(event))
    return length + _masked_crc(length) + event + _masked_crc(event)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _masked_crc(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ _CRC32C * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)
