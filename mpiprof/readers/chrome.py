"""Chrome's trace event format as a table. Kineto, TensorFlow and Horovod each give it a meaning of their own."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec
import polars as pl

from mpiprof.readers import content
from mpiprof.readers.json_stream import Event, EventStream
from mpiprof.readers.repair import MAX_TIME_NS
from mpiprof.readers.source import NotATrace

_READ = frozenset("XBEiIMC")
# Arrows, which correlation ids give again, and the lives of objects.
_NOT_EVENTS = frozenset([*"stfNOD", None])
_THREAD = ("pid", "tid")


def recognises(head: bytes) -> bool:
    is_object = re.match(rb"(\xef\xbb\xbf)?\s*\{", head) and re.search(rb'"(traceEvents|deviceProperties)"', head)
    return bool(is_object or (re.match(rb"(\xef\xbb\xbf)?\s*\[\s*\{", head) and b'"ph"' in head))


@dataclass(frozen=True)
class ChromeTrace:
    """Both frames have ph, cat, name, pid, tid, start_ns, dur_ns and args. The ids are text."""

    slices: pl.DataFrame  # complete events, pairs of begin and end, and marks; also has `unfinished`
    others: pl.DataFrame  # metadata and counters
    header: dict[str, object]
    losses: Counter[str]

    @property
    def warnings(self) -> list[str]:
        return [content.CUT_OFF] * self.losses["cut_off_files"]

    def names(self, of: str) -> pl.DataFrame:
        """The ids of each `process` or `thread` that has a name, which is in a column of that word."""
        ids = ["pid"] if of == "process" else list(_THREAD)
        named = self.others.filter(ph="M", name=f"{of}_name")
        return named.select(*ids, pl.col("args").str.json_path_match("$.name").alias(of)).unique(ids, keep="last")

    def named_slices(self) -> pl.DataFrame:
        return self.slices.join(self.names("process"), on="pid", how="left", maintain_order="left").join(
            self.names("thread"), on=_THREAD, how="left", maintain_order="left"
        )

    def counters(self) -> pl.DataFrame:
        value = pl.col("args").str.extract(r'":(-?\d[\d.eE+-]*)').cast(pl.Float64, strict=False)
        rows = self.others.filter(pl.col("ph") == "C", pl.col("start_ns").abs() < MAX_TIME_NS)
        return rows.select("name", time_ns="start_ns", value=value).drop_nulls().filter(pl.col("value").is_finite())


def load(path: Path) -> ChromeTrace:
    stream = EventStream(path)
    frames = []
    for batch in stream:
        events = [event for event in batch if event.ph in _READ]
        if len(events) < len(batch):
            stream.losses["dropped_unknown_events"] += sum(e.ph not in _NOT_EVENTS for e in batch) - len(events)
        frames.append(_frame(events))
    rows = pl.concat(frames, rechunk=False)
    if rows.is_empty() and +stream.losses:
        raise NotATrace("it is JSON that is cut off or damaged before its first event.")
    phase = pl.col("ph")
    slices = rows.filter(phase.is_in(["X", "i", "I"])).with_columns(
        dur_ns=pl.when(phase == "X").then("dur_ns").otherwise(0), unfinished=False
    )
    edges = rows.filter(phase.is_in(["B", "E"]))
    if len(edges):
        slices = pl.concat([slices, _paired(edges, rows.select(pl.col("start_ns").max()).item(), stream.losses)])
    return ChromeTrace(slices, rows.filter(phase.is_in(["M", "C"])), stream.header, stream.losses)


def _frame(events: list[Event]) -> pl.DataFrame:
    if not events:
        return _frame([Event()]).clear()
    # One string a column crosses into Polars many times faster than one a value. JSON holds no NUL.
    columns = {
        "ph": pl.Series([event.ph for event in events], dtype=pl.String),
        "cat": pl.Series([event.cat for event in events], dtype=pl.String),
        "name": pl.Series([event.name for event in events], dtype=pl.String),
        "pid": _ids([event.pid for event in events]),
        "tid": _ids([event.tid for event in events]),
        "start_ns": _split([event.ts for event in events]),
        "dur_ns": _split([event.dur for event in events]),
        "args": _split([msgspec.json.format(event.args, indent=-1) for event in events]),
    }
    args = pl.col("args")
    return pl.DataFrame(columns).with_columns(
        _nanoseconds(pl.col("start_ns")),
        _nanoseconds(pl.col("dur_ns")),
        pl.when(args.str.starts_with('{"')).then(args),
    )


def _ids(values: list[int | str | None]) -> pl.Series:
    texts = {value: "" if value is None else str(value) for value in set(values)}
    return pl.Series(list(map(texts.__getitem__, values)), dtype=pl.String)


def _split(values: list[msgspec.Raw] | list[bytes]) -> pl.Series:
    return pl.Series([b"\0".join(values).decode(errors="replace")]).str.split("\0")[0]  # type: ignore[no-any-return]


def _nanoseconds(microseconds: pl.Expr) -> pl.Expr:
    """Exact for decimals, whose whole part and fraction are read apart."""
    text = microseconds.str.strip_chars('"')
    parts = text.str.splitn(".", 2)
    whole = parts.struct[0].cast(pl.Int64, strict=False)
    digits = parts.struct[1].fill_null("0")
    fraction = digits.cast(pl.Float64, strict=False) * 1000 / 10.0 ** digits.str.len_bytes()
    exact = whole * 1000 + fraction.round().cast(pl.Int64, strict=False)
    rounded = (text.cast(pl.Float64, strict=False) * 1000).round().cast(pl.Int64, strict=False)
    is_plain = ~text.str.contains("[-eE]") & (whole < MAX_TIME_NS // 1000)
    return pl.when(is_plain).then(exact).otherwise(rounded).name.keep()


def _paired(edges: pl.DataFrame, last_ns: int | None, losses: Counter[str]) -> pl.DataFrame:
    """A slice for each begin. It ends at the next end of its depth on its thread, or else with the trace."""
    begins = pl.col("ph") == "B"
    balance = pl.when(begins).then(1).otherwise(-1).cum_sum().over(_THREAD)
    floor = pl.col("balance").cum_min().clip(upper_bound=0)
    edges = edges.with_columns(balance=balance).with_columns(
        stray=(floor < floor.shift(fill_value=0)).over(_THREAD),
        depth=pl.col("balance") - floor.over(_THREAD) + (~begins).cast(pl.Int32),
    )
    losses["dropped_ends_without_start"] += int(edges["stray"].sum())
    ends = pl.col("start_ns", "args").shift(-1).over(*_THREAD, "depth").name.prefix("end_")
    return (
        edges.filter(~pl.col("stray"))
        .with_columns(ends)
        .filter(begins)
        .with_columns(
            dur_ns=pl.col("end_start_ns").fill_null(pl.lit(last_ns, pl.Int64)) - pl.col("start_ns"),
            args=pl.coalesce("args", "end_args"),
            unfinished=pl.col("end_start_ns").is_null(),
        )
        .drop("balance", "stray", "depth", "end_start_ns", "end_args")
    )
