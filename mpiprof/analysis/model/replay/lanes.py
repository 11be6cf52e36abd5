"""A rank's time as a lane: stretches of work and transfer, between the points where it meets the others.

At a post it says that it has arrived. At a gate it stops until the posts that it needs have been made. The time that it
waited is left out, since a replay works that out again.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mpiprof.analysis.model.activity import Activity
from mpiprof.analysis.model.matching import NEVER, Sides, ints
from mpiprof.analysis.model.periods import Pieces
from mpiprof.analysis.model.replay.streams import stream_of
from mpiprof.analysis.model.spans import Floats, Ints, Mask
from mpiprof.analysis.thresholds import ENOUGH_PERIODS
from mpiprof.trace import operations

# In the order in which those of one moment are played.
ARRIVAL, ENTRY, GATE, EDGE = range(4)
_SIDES_PLAYED, _MANY_SIDES, _MOST_SIDES, _BLOCKS = 40_000, 160_000, 1_000_000, 8
_ENTRY_BIT, _RANK_MIX = 1 << 62, 0x9E3779B1


@dataclass(frozen=True)
class Lane:
    """Each row is a point, with the stretch that leads up to it."""

    time: Ints
    kind: Ints
    slot: Ints  # joins posts to gates
    period: Ints  # -1 where the lane begins, or begins again
    work: Floats
    transfer: Floats
    waited: Floats
    stalled: Floats  # the part of `transfer` that is played on a stream, so that a replay works it out again too
    on_stream: Floats  # at a gate: how long such a transfer takes, from the last post
    after: Ints  # at a gate: the gate whose transfer comes before its own on the stream, or -1
    unlaunched: Floats  # the part of `work` in which the host had not enqueued the next exchange
    aside: Floats  # the part of `work` that went to input and collections
    group: Ints  # the one whose transfer the stretch holds
    stretch: Ints  # how many arrivals came before it in its period
    in_doubt: Ints  # not by point: the periods that it cannot play


def sample_of(sides: Ints) -> Mask:
    """The periods to play, given how many sides of exchanges each has: all, or a few blocks spread over the run."""
    busy = np.flatnonzero(sides)
    if sides.sum() <= _SIDES_PLAYED:
        return np.ones(len(sides), bool)
    each = sides.sum() / len(busy)
    # Long periods are worth a longer wait, and a few of them the longest.
    wanted = max(_SIDES_PLAYED / each, min(4 * ENOUGH_PERIODS, _MANY_SIDES / each), ENOUGH_PERIODS)
    count = int(min(wanted, _MOST_SIDES / each))
    blocks = min(max(count // ENOUGH_PERIODS, 1), _BLOCKS)
    chosen = np.zeros(len(sides), bool)
    for part in np.array_split(busy, blocks):
        chosen[part[max(len(part) - count // blocks, 0) // 2 :][: count // blocks]] = True
    return chosen


def _slots(rank: int, rows: Ints, sides: Sides, one_sided: Mask) -> tuple[Ints, Ints]:
    """For each of these sides, the slot that it posts to and the one that it needs."""
    key, own_key = (ints(sides.table[column].gather(rows)) for column in ("key", "own_key"))
    posted = np.where(one_sided, key ^ ((rank + 1) * _RANK_MIX), np.where(own_key == NEVER, key, own_key))
    return posted, np.where(one_sided, key ^ ((sides.awaited[rows] + 1) * _RANK_MIX), key)


def _gates(rows: Ints, sides: Sides, activity: Activity, one_sided: Mask) -> tuple[Mask, Ints]:
    """For each of these sides, whether the rank stops for it, and when it could go on."""
    table, ready, begin = sides.table.select("role", "collective")[rows], sides.ready[rows], activity.begin[rows]
    # A send that was never seen to wait may not need its receiver at all.
    may_not_wait = table["role"].eq_missing("send").to_numpy() & ~sides.on_gpu[rows]
    stops = activity.blocks[rows] & (ready > np.where(may_not_wait, begin, NEVER))
    stops |= activity.blocks[rows] & table["collective"].to_numpy() & ~one_sided
    gate = np.maximum(ready, begin)
    # What ended behind a compute kernel held nothing up before the GPU next stood still.
    hidden = activity.gpu_compute.holds(sides.end[rows] - 1)
    next_stop = np.append(activity.blocked.starts, -NEVER)[np.searchsorted(activity.blocked.starts, sides.end[rows])]
    return stops, np.where(hidden & ~activity.blocked.holds(gate), next_stop, gate)


def lane_of(rank: int, pieces: Pieces, sample: Mask, sides: Sides, activity: Activity, groups: Ints) -> Lane:
    chosen = np.append(sample[pieces.period], False)
    rows = np.flatnonzero(sides.matched & (chosen[pieces.at(sides.start)] | chosen[pieces.at(sides.end - 1)]))
    table = sides.table.select("collective", "operation", "key", "root")[rows]
    one_sided = (table["collective"] & table["operation"].is_in(operations.ONE_SIDED)).to_numpy()
    (posted, needed), (stops, gate) = _slots(rank, rows, sides, one_sided), _gates(rows, sides, activity, one_sided)
    # A root that collects needs every rank, and not just the one that happened to come last.
    collects = one_sided & table["operation"].is_in([operations.REDUCE, operations.GATHER]).to_numpy()
    at_root, key = collects & (ints(table["root"]) == rank) & activity.blocks[rows], ints(table["key"])
    needed, stops = np.where(at_root, key, needed ^ sides.by_entry[rows] * _ENTRY_BIT), stops | at_root

    stream = stream_of(rows, pieces, sides, activity, groups)
    arrival, on_stream = sides.start[rows], np.zeros(len(rows))
    at, follows = np.searchsorted(rows, stream.rows), np.full(len(rows), -1)
    # A gate comes just before what the GPU begins as it opens.
    arrival[at], gate[at], stops[at], on_stream[at] = stream.arrival, stream.needed - 1, True, stream.transfer_ns
    follows[at] = np.where(stream.after < 0, -1, np.searchsorted(rows, stream.after))

    edges = np.unique(np.append(pieces.start[chosen[:-1]], pieces.stop[chosen[:-1]]))
    points: list[tuple[Ints, int, Ints | int, Ints | int]] = [
        (arrival, ARRIVAL, posted, -1),
        (sides.entry[rows], ENTRY, posted ^ _ENTRY_BIT, -1),
        (arrival[collects], ENTRY, key[collects], -1),
        (gate[stops], GATE, needed[stops], np.flatnonzero(stops)),
        (edges, EDGE, 0, -1),
    ]
    time, kind, slot, side = (
        np.concatenate([np.broadcast_to(point[column], len(point[0])) for point in points]) for column in range(4)
    )
    order = np.lexsort((kind, time))
    order = order[(chosen[pieces.at(time)] | chosen[pieces.at(time - 1)])[order]]
    time, kind, slot, side = time[order], kind[order], slot[order], side[order]
    gate_of = np.full(len(rows) + 1, -1)
    gate_of[side[side >= 0]] = np.flatnonzero(side >= 0)
    group, on_stream = np.append(groups[rows], 0)[side], np.append(on_stream, 0)[side]

    before = np.append(time[:1], time[:-1])
    inside = np.where(before < time, pieces.at(before), pieces.at(time - 1))
    period = np.where(chosen[inside], np.append(pieces.period, -1)[inside], -1)
    on_host = (activity.input | activity.collecting) - activity.blocked
    on_host = on_host & activity.unlaunched if sides.on_gpu.any() else on_host
    blocked, waited, stalled, unlaunched, aside = (
        spans.within(before, time) * (period >= 0)
        for spans in (activity.blocked, activity.waiting, stream.stalled, activity.unlaunched, on_host)
    )
    last_gate = np.maximum.accumulate(np.where(kind == GATE, np.arange(len(kind)), 0))
    arrivals = np.cumsum(kind == ARRIVAL) - (kind == ARRIVAL)
    first = np.maximum.accumulate(np.where(period != np.roll(period, 1), np.arange(len(kind)), 0))
    return Lane(
        time=time,
        kind=kind,
        slot=slot,
        period=period,
        work=((time - before) * (period >= 0) - blocked).astype(float),
        transfer=(blocked - waited).astype(float),
        waited=waited.astype(float),
        stalled=stalled.astype(float),
        on_stream=on_stream,
        after=gate_of[np.append(follows, -1)[side]],
        unlaunched=unlaunched.astype(float),
        aside=aside.astype(float),
        group=np.where(on_stream > 0, group, np.roll(group[last_gate], 1)),
        in_doubt=stream.in_doubt,
        stretch=arrivals - arrivals[first],
    )
