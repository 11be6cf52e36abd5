"""Arrows from sends to receives and from launches to GPU work.

An arrow's id is a hash of what both its ends know, so each rank is written without a look at any other.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from mpiprof.trace.tables import GPU_KINDS
from mpiprof.writers.wire import Array


@dataclass(frozen=True)
class Ends:
    """Ends of arrows: `ids[i]` touches the event in row `rows[i]`. `rows` never falls."""

    rows: Array
    ids: Array

    def within(self, first: int, count: int) -> Ends:
        """Those that touch `count` rows from `first` on, with the rows counted from there."""
        low, high = np.searchsorted(self.rows, [first, first + count])
        return Ends(self.rows[low:high] - first, self.ids[low:high])


def find_arrows(rank: int, events: pl.DataFrame, exchanges: pl.DataFrame) -> Ends:
    """The ends that lie on one rank's events. Perfetto puts an arrow's head on whichever end begins later."""
    numbered = events.select("kind", "name", "track", "start_ns", "dur_ns", "correlation").with_row_index("row")
    parts = [*_launches(rank, numbered), *_messages(rank, numbered, exchanges)]
    if not parts:
        return Ends(np.empty(0, np.int64), np.empty(0, np.uint64))
    both = pl.concat(parts).sort("row")
    return Ends(both["row"].cast(pl.Int64).to_numpy(), both["id"].to_numpy())


def _launches(rank: int, events: pl.DataFrame) -> list[pl.DataFrame]:
    if events["correlation"].null_count() == len(events):
        return []
    linked = events.select("row", "correlation", on_gpu=pl.col("kind").is_in(GPU_KINDS)).drop_nulls()
    launches = linked.filter(~pl.col("on_gpu")).group_by("correlation").agg(launch=pl.col("row").min())
    pairs = linked.filter("on_gpu").join(launches, on="correlation")
    pairs = pairs.with_columns(id=pl.col("row").cast(pl.UInt64) + ((rank + 1) << 32))
    return [pairs.select(row="launch", id="id"), pairs.select("row", "id")]


def _messages(rank: int, events: pl.DataFrame, exchanges: pl.DataFrame) -> list[pl.DataFrame]:
    sides = exchanges.filter(pl.col("role") != "collective").drop_nulls(["comm", "seq", "peer"])
    if sides.is_empty():
        return []
    sends, own = pl.col("role") == "send", pl.lit(rank, pl.Int32)
    sender, receiver = pl.when(sends).then(own).otherwise("peer"), pl.when(sends).then("peer").otherwise(own)
    # As text, since a hash of several columns need not depend on their order.
    key = pl.concat_str(sender, receiver, pl.col("tag").fill_null(-1), "seq", "comm", separator=" ")
    sides = sides.with_columns(id=key.hash())
    tails = sides.filter(sends).select("id", "track", "start_ns", "name")
    heads = sides.filter(~sends).select("id", "end_ns", track="wait_track", start_ns="wait_start_ns").drop_nulls()
    return [
        _on_events(tails, events, pl.col("name") == pl.col("name_right")),
        _on_events(heads, events, pl.col("end_ns") == pl.col("start_ns") + pl.col("dur_ns")),
    ]


def _on_events(sides: pl.DataFrame, events: pl.DataFrame, fits: pl.Expr) -> pl.DataFrame:
    """Each side's event. Where several begin together on its track, the innermost of those that fit best."""
    candidates = sides.join(events, on=["start_ns", "track"])
    if candidates["id"].n_unique() < len(candidates):
        candidates = candidates.sort(fits.fill_null(False), "row").unique("id", keep="last")
    return candidates.select("row", "id")
