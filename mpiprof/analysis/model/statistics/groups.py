"""What each group of ranks moved, and how long that took in each period."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from mpiprof.analysis.model.activity import Activity
from mpiprof.analysis.model.matching import NEVER, Sides, ints
from mpiprof.analysis.model.spans import Floats, Ints
from mpiprof.analysis.report import Group
from mpiprof.rundir.manifest import RankInfo
from mpiprof.trace import operations

_ROUTES_A_RANK, _LISTED = 8, 200
# What crosses each link for a byte of a rank's own part, as NCCL's tests count it.
_SIZE = pl.col("comm_size").fill_null(2).clip(1)
_ON_THE_BUS = (
    pl.when(pl.col("operation") == operations.ALL_REDUCE)
    .then(2 * (_SIZE - 1) / _SIZE)
    .when(pl.col("operation").is_in([operations.ALL_GATHER, operations.REDUCE_SCATTER]))
    .then(_SIZE - 1)
    .when(pl.col("operation") == operations.ALL_TO_ALL)
    .then((_SIZE - 1) / _SIZE)
    .otherwise(1)
)


@dataclass
class Route:
    """The collectives of one group, the messages from one rank to another, or those that GPUs move in batches among
    the same ranks. Arrays are by period."""

    name: str
    transfer: Floats  # on the rank that had least of it
    bytes: Floats
    calls: Floats
    largest: Floats  # of the messages, on any rank: a batch lasts as long as that takes
    is_message: bool
    on_gpu: bool
    size: int  # of its communicator; 0 if not known
    ranks: set[int] = field(default_factory=set)


class Groups:
    def __init__(self, periods: int) -> None:
        self._periods = periods
        self.routes: dict[int, Route] = {}
        self._sums: dict[str, Floats] = {}
        self._members: dict[str, list[int]] = {}
        self._names: dict[str, str] = {}

    def add(self, info: RankInfo, sides: Sides, activity: Activity, period: Ints) -> Ints:
        """Returns the route of each side."""
        if sides.table.is_empty():
            return np.empty(0, np.int64)
        self._names |= info.group_names
        is_send, peer = pl.col("role") == "send", pl.col("peer").cast(pl.Int64)
        pair = pl.when(is_send).then(peer * 2**31 + info.rank).otherwise(peer + info.rank * 2**31)
        route = (pl.col("comm").hash() ^ pl.when(~pl.col("collective")).then(pair).hash()).reinterpret(signed=True)
        in_tensors = pl.col("fused") & ~pl.col("on_gpu")
        table = sides.table.with_columns(
            route=route,
            # A library that fuses tensors matches each as if it had a communicator of its own.
            comm=pl.when(in_tensors).then("kind").otherwise("comm"),
            bytes=pl.col("bytes").fill_null(0).clip(0),
            begin=activity.begin,
            ready=np.maximum(activity.begin, sides.ready),
            timed=sides.matched & (sides.end != NEVER) & (sides.on_gpu | activity.blocks),
            # Only a side that was waited for from its start shows how long the bytes took.
            shows=pl.lit(np.maximum(sides.ready, sides.start) >= sides.entry) & ~in_tensors,
            leads=True,
        )
        if (table["fused"] & table["on_gpu"]).any():
            table = _in_batches(table)
        counts = pl.col("timed") & pl.col("leads")
        table = table.with_columns(
            transfer=(pl.col("end_ns") - pl.col("ready")).clip(0).fill_null(0) * counts,
            wait=(pl.col("ready") - pl.col("begin")) * counts,
        )
        shown = pl.col("timed") & pl.col("shows") & ~is_send & pl.col("peer").ne_missing(info.rank)
        sums = table.group_by("comm").agg(
            pl.len(),
            pl.col("bytes").filter(pl.col("role") != "recv").sum(),
            pl.col("wait", "transfer").sum(),
            bus=(pl.col("bytes") * _ON_THE_BUS).filter(shown).sum(),
            bus_ns=pl.col("transfer").filter(shown).sum(),
        )
        for comm, *figures in sums.drop_nulls("comm").sort("transfer", "comm").tail(_LISTED).iter_rows():
            self._sums[comm] = self._sums.get(comm, 0) + np.array(figures, float)
            self._members.setdefault(comm, []).append(info.rank)
        self._add_routes(info.rank, table.with_columns(period=period, counts=shown & pl.lit(period >= 0)))
        return ints(table["route"])

    def listed(self) -> list[Group]:
        """Those that took longest first."""
        longest = sorted(self._sums, key=lambda comm: (-self._sums[comm][2:4].sum(), comm))[:_LISTED]
        return [self._group(comm) for comm in longest]

    def _add_routes(self, rank: int, table: pl.DataFrame) -> None:
        columns = ("route", "period", "transfer", "bytes", "comm_size", "comm", "collective", "on_gpu")
        shown = table.select(columns).filter(table["counts"])
        busiest = shown.group_by("route").agg(pl.col("transfer").sum()).sort("transfer", "route").tail(_ROUTES_A_RANK)
        peers = table.select("route", "peer").filter(~table["collective"]).drop_nulls().unique()
        for key in busiest["route"]:
            rows, largest = shown.filter(route=key), np.zeros(self._periods)
            period, (*_, comm_size, comm, collective, on_gpu) = ints(rows["period"]), rows.row(0)
            transfer, size, calls = (
                np.bincount(period, weights, self._periods).astype(float)
                for weights in (ints(rows["transfer"]), ints(rows["bytes"]), None)
            )
            name = self._names.get(comm, comm)
            route = Route(name, transfer, size, calls, largest, not collective, on_gpu, comm_size or 0)
            route = self.routes.setdefault(key, route)
            route.transfer = np.where(calls == route.calls, np.minimum(route.transfer, transfer), route.transfer)
            route.ranks |= {rank, *peers.filter(route=key)["peer"]}
            if not collective:
                np.maximum.at(route.largest, period, ints(rows["bytes"]).astype(float))

    def _group(self, comm: str) -> Group:
        ranks = self._members[comm]
        calls, size, wait, transfer, bus, bus_ns = (self._sums[comm] / len(ranks)).tolist()
        return Group(
            name=self._names.get(comm, comm),
            comm=comm,
            ranks=ranks,
            calls=round(calls),
            bytes=round(size),
            wait_ns=round(wait),
            transfer_ns=round(transfer),
            bus_bytes_per_second=bus / bus_ns * 1e9 if bus and bus_ns else None,
        )


def _in_batches(table: pl.DataFrame) -> pl.DataFrame:
    """Operations that a GPU runs at once, as in an all-to-all, wait and transfer as one. One `leads` the rest."""
    is_batched, stream = pl.col("fused") & pl.col("on_gpu"), ["comm", "collective", "fused", "on_gpu"]
    begins = (pl.col("start_ns") >= pl.col("end_ns").cum_max().shift()).fill_null(True) | ~is_batched
    table, batch = table.with_columns(batch=begins.cum_sum().over(stream)), [*stream, "batch"]
    own, peer = pl.col("rank").cast(pl.Int64), pl.col("peer").cast(pl.Int64)
    # The same on every rank that has the same members in its batch.
    members = own.first().hash() ^ peer.filter(peer != own).unique().hash().bitwise_xor()
    route = (pl.col("comm").first().hash() ^ members).reinterpret(signed=True)
    is_heard = (pl.col("role") != "send") & peer.ne_missing(own)
    together = table.group_by(batch).agg(
        pl.col("end_ns", "ready").max(), pl.col("begin").min(), pl.col("timed").all(), of_batch=route
    )
    table = table.drop("end_ns", "ready", "begin", "timed").join(
        together, on=batch, how="left", nulls_equal=True, maintain_order="left"
    )
    return table.with_columns(
        route=pl.when(is_batched & ~pl.col("collective")).then(pl.coalesce("of_batch", "route")).otherwise("route"),
        leads=(pl.int_range(pl.len()) == is_heard.arg_max()).over(batch),
    )
