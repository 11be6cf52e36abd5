"""Horovod's timeline. Rank 0 alone writes it, and each of its "processes" is a tensor."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import polars as pl

from mpiprof.readers import chrome
from mpiprof.readers.repair import repaired
from mpiprof.readers.source import Source, integer_arg, unix_origin

_CYCLE_TRACK = "Horovod cycles"
_ELEMENT_BITS = r'"dtype":"[a-z]+(8|16|32|64)"'


def recognises(head: bytes) -> bool:
    marks = rb'"(NEGOTIATE_[A-Z]+|CYCLE_START|start_time_since_epoch_in_micros)"'
    return chrome.recognises(head) and b'"traceEvents"' not in head and bool(re.search(marks, head))


def read(path: Path) -> list[Source]:
    """The mark `rank N ready`, whose `peer` is N, is when rank 0 learnt that N had submitted the tensor."""
    file = chrome.load(path)
    slices = file.slices.join(file.names("process"), on="pid", how="left", maintain_order="left")
    peer = pl.when(pl.col("ph") == "X").then(pl.col("name").cast(pl.UInt16, strict=False)).cast(pl.Int32)
    tensor = pl.coalesce("process", pl.lit("tensor ") + pl.col("pid"))
    events = slices.with_columns(
        kind=pl.lit("horovod"),
        name=pl.coalesce(pl.format("rank {} ready", peer), "name"),
        peer=peer,
        track=pl.when(pl.col("pid") == "").then(pl.lit(_CYCLE_TRACK)).otherwise(tensor),
        bytes=_tensor_bytes(),
    )
    trace = repaired(events, file.losses, file.warnings)
    last_peer = trace.events.select(pl.col("peer").max()).item()
    start_us = file.others.select(integer_arg("start_time_since_epoch_in_micros").max()).item()
    return [
        Source(
            replace(trace, warnings=(*trace.warnings, *_late_ranks(trace.events))),
            rank=0,
            size=None if last_peer is None else last_peer + 1,
            origin_unix_ns=unix_origin(trace.events, start_us and start_us * 1000),
            rank_0_only=True,
        )
    ]


def _tensor_bytes() -> pl.Expr:
    args = pl.col("args")
    sides = args.str.extract(r'"shape":"\[([0-9, ]*)\]"').str.extract_all("[0-9]{1,15}").cast(pl.List(pl.Float64))
    # Lists have no product.
    elements = sides.list.eval(pl.element().log()).list.sum().exp().round().cast(pl.Int64, strict=False)
    return elements * (args.str.extract(_ELEMENT_BITS).cast(pl.Int64) // 8)


def _late_ranks(events: pl.DataFrame) -> list[str]:
    """Names the rank that the others waited for, if one accounts for most of all waiting."""
    negotiations = events.filter(pl.col("name").str.starts_with("NEGOTIATE_"), ~pl.col("unfinished"))
    ready = events.drop_nulls("peer").select("track", "start_ns", "peer").sort("start_ns", maintain_order=True)
    rounds = negotiations.select("track", "start_ns", round="start_ns").sort("start_ns")
    waits = (
        ready.join_asof(rounds, on="start_ns", by="track", check_sortedness=False)
        .drop_nulls("round")
        .group_by("track", "round")
        .agg(pl.col("peer").last(), ranks=pl.len(), lead_ns=pl.col("start_ns").diff().last())
        .filter(pl.col("ranks") > 1)
    )
    if waits.is_empty():
        return []
    peer, count, lead_ns = waits.group_by("peer").agg(pl.len(), pl.col("lead_ns").median()).sort("len", "peer").row(-1)
    if count * 2 <= len(waits):
        return []
    return [
        f"In Horovod's timeline rank {peer} was the last to be ready in {count} of the {len(waits)} negotiations "
        f"that name ranks, by a median of {lead_ns / 1e6:.1f} ms."
    ]
