"""Collectives that a GPU ran beside its kernels, in steps whose kernels were recorded.

How much of such a transfer holds the kernels up depends on when it could begin. A rank that is ahead stands still
through transfers that it would hide if the others kept up. So a replay plays them on the side, one after the other.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mpiprof.analysis.model.activity import Activity
from mpiprof.analysis.model.matching import NEVER, Sides, ints
from mpiprof.analysis.model.periods import Pieces
from mpiprof.analysis.model.spans import Ints, Mask, Spans
from mpiprof.analysis.thresholds import JITTER_NS, MOST


@dataclass(frozen=True)
class Stream:
    """A row for each collective."""

    rows: Ints  # among the sides
    after: Ints  # the side that had to end first, or -1
    arrival: Ints  # when it could have begun, had nothing been queued before it
    needed: Ints  # when the kernels could not go on without it
    transfer_ns: Ints
    in_doubt: Ints  # the periods in which one was queued behind kernels, and no launch says for how long
    stalled: Spans  # the part of the transfers for which the kernels stood still


def stream_of(rows: Ints, pieces: Pieces, sides: Sides, activity: Activity, groups: Ints) -> Stream:
    """Of those `rows` that are such collectives."""
    rows = rows[(sides.on_gpu & activity.blocks & sides.table["collective"].to_numpy())[rows]]
    has_kernels = np.append(activity.gpu_compute.within(pieces.start, pieces.stop) > 0, False)
    rows = rows[has_kernels[pieces.at(sides.start[rows])]]
    start, end = sides.start[rows], sides.end[rows]

    # NCCL runs a communicator's operations in turn, unless they were launched as one.
    order, before = np.argsort(groups[rows], kind="stable"), np.full(len(rows), -1)
    before[order[1:]] = np.where(np.diff(groups[rows][order]) == 0, order[:-1], -1)
    follows = (before >= 0) & (end[before] - start < MOST * (end - start))
    is_queued = follows & (start - end[before] <= JITTER_NS)
    enqueued = ints(sides.table["enqueue_ns"])[rows]
    data_ready = np.clip(activity.kernels_done(enqueued), pieces.start[pieces.at(start)], start)
    arrival = np.where(is_queued & (enqueued != NEVER), data_ready, start)
    in_doubt = is_queued & (enqueued == NEVER) & (activity.gpu_compute.within(start[before], start) > JITTER_NS)

    # The gaps between kernels are blocked time too, and are no sign that a kernel needed it.
    blocked, last_part = activity.blocked, np.maximum(start, end - 2 * JITTER_NS)
    holds = blocked.within(last_part, end) > MOST * (end - last_part)
    stall = np.searchsorted(blocked.starts, end[holds]) - 1
    end[holds] = np.minimum(end[holds], blocked.ends[stall])
    stalls = Spans.of(blocked.starts[stall], end[holds])
    # One that only ended during another's stall was not needed by then.
    begun_anew = np.setdiff1d(np.flatnonzero(sides.on_gpu), rows[is_queued], assume_unique=True)
    goes_on = np.sort(np.concatenate([blocked.ends, sides.start[begun_anew], [-NEVER]]))
    frees = holds & (goes_on[np.searchsorted(goes_on, end - JITTER_NS)] <= end + JITTER_NS)
    begun = np.minimum(np.maximum(sides.ready[rows], start), end)
    moving = Spans.of(begun, end)
    return Stream(
        rows=rows,
        after=np.where(follows, rows[before], -1),
        arrival=arrival,
        needed=_when_needed(end, frees, groups[rows], pieces.at(start)),
        transfer_ns=end - begun,
        in_doubt=pieces.period[pieces.at(start[in_doubt])],
        stalled=(moving & stalls) - activity.waiting,
    )


def _when_needed(end: Ints, frees: Mask, group: Ints, piece: Ints) -> Ints:
    """When one of its own group next let the GPU go on, or at the latest when any last did so in a step."""

    def first_from(times: Ints, rows: Mask) -> Ints:
        ordered = np.append(np.sort(times), -NEVER)
        found: Ints = ordered[np.searchsorted(ordered, end[rows])]
        return found

    lasts = np.full(piece.max(initial=0) + 1, NEVER)
    np.maximum.at(lasts, piece[frees], end[frees])
    needed = first_from(lasts, np.ones_like(frees))
    for rows in (group == each for each in np.unique(group[frees])):
        needed[rows] = np.minimum(needed[rows], first_from(end[rows & frees], rows))
    return needed
