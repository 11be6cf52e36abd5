"""Work that a GPU did behind an exchange, where no kernels were recorded to show it.

A GPU that waits in one exchange may be computing towards the next, and then seems to have less work than it has. The
slowest rank waits in none, so all its work shows.
"""

from __future__ import annotations

import numpy as np

from mpiprof.analysis.model.replay.lanes import Lane
from mpiprof.analysis.model.spans import Floats, Mask
from mpiprof.analysis.thresholds import JITTER_NS, MAY_BE_HIDDEN


def profile(lane: Lane, column: Floats, periods: Mask) -> Floats:
    """The mean of `column` between each two arrivals of a period."""
    inside = np.append(periods, False)[lane.period]
    return np.bincount(lane.stretch[inside], column[inside]) / max(len(np.unique(lane.period[inside])), 1)


def stretch_sums(lane: Lane, column: Floats, at: Lane) -> Floats:
    """For each point of `at`, the sum of that column of `lane` in the same period and between the same two arrivals."""
    width = max(lane.stretch.max(initial=0), at.stretch.max(initial=0)) + 1
    keys, groups = np.unique(
        np.concatenate([each.period * width + each.stretch for each in (lane, at)]), return_inverse=True
    )
    sums: Floats = np.bincount(groups[: len(column)], column, len(keys)).astype(float)[groups[len(column) :]]
    return sums


def may_hide_work(slow: Lane, peer: Lane, periods: Mask) -> bool:
    """Whether the peer's operations were queued, one behind the other, where the slow rank worked between them."""
    work, slow_work = (profile(lane, lane.work, periods) for lane in (peer, slow))
    if len(work) != len(slow_work):
        return True
    return bool(slow_work[work <= JITTER_NS].sum() > MAY_BE_HIDDEN * (slow_work.sum() - work.sum()))


def true_share(slow: Lane, peer: Lane, periods: Mask) -> float | None:
    """How much of the slow rank's apparent extra work is real; None if no stretch shows whole on the peer.

    The stretches that are long on the peer are those that show there, and they give the ratio of the two GPUs' speeds.
    Each of its other stretches is taken to be as quick, as far as the wait that it ran behind allows.
    """
    work, waited, late = (profile(peer, column, periods) for column in (peer.work, peer.waited, peer.unlaunched))
    slow_work, moved, slow_late = (
        profile(slow, column, periods) for column in (slow.work, slow.transfer, slow.unlaunched)
    )
    apparent = slow_work.sum() - work.sum()
    if len(work) != len(slow_work) or apparent <= 0 or not work.any():
        return 1.0
    on_gpu = slow_work - np.maximum(slow_late - late, 0)
    ratios = on_gpu / np.maximum(work, 1)
    order = np.argsort(ratios)
    middle = order[np.searchsorted(np.cumsum(work[order]), work.sum() / 2)]
    ratio = max(ratios[middle], 1)
    if (waited + moved)[middle] > MAY_BE_HIDDEN * work[middle]:
        return None
    true_work = np.clip((on_gpu + moved) / ratio - moved, work, work + waited)
    return float(np.clip((slow_work.sum() - true_work.sum()) / apparent, 0, 1))
