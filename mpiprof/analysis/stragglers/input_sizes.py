"""Compares like with like where the inputs' sizes, and so the work, differ from step to step."""

from __future__ import annotations

import numpy as np
from numpy.polynomial import Polynomial

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import Floats, Ints, Mask, first_to_last
from mpiprof.analysis.stragglers.lateness import STEADY, Delay, on_average, slow_stretch
from mpiprof.analysis.thresholds import ENOUGH_PERIODS


def as_usual(job: Job, a_step: Floats, usual: Mask) -> Floats:
    """What that time would be in each period, by the `usual` ones and the size of the period's largest input."""
    rows, by_size = job.scope.rows, np.zeros(len(a_step))
    size = (job.times.input_size[rows] / np.maximum(job.times.steps[rows], 1)).max(axis=0)
    is_known = usual.sum() >= 2 * ENOUGH_PERIODS and np.isfinite(size[job.scope.judged]).all()
    if is_known and size[usual].std() > thresholds.LEAST_DELAY * size[usual].mean():
        by_size = max(np.polyfit(size[usual], a_step[usual], 1)[0], 0) * np.nan_to_num(size)
    return by_size + on_average((a_step - by_size)[usual])


def slow_for_its_inputs(job: Job, peers: Ints) -> Delay | None:
    """The one of `peers` that takes longer than the others do over inputs of the same size."""
    times, judged = job.times, job.scope.judged & np.isfinite(job.times.input_size[peers]).all(axis=0)
    steps = np.maximum(times.steps[peers], 1)
    own, size = job.own[peers] / steps, times.input_size[peers] / steps
    if (
        not judged.any()
        or np.median(np.ptp(size[:, judged], axis=0)) <= thresholds.LEAST_DELAY * size[:, judged].mean()
    ):
        return None
    # A GPU that waited may have hidden some of its work, and a step with kernels shows more of it than the rest.
    hides = 2 * job.overlapped[judged].sum() > judged.sum()
    waited = times.held[peers] > thresholds.MAY_BE_HIDDEN * job.own[peers]
    whole = judged & (job.overlapped == hides) & ~(waited & hides)
    row = int(np.nansum(own - _expected(own, size, whole), axis=1, where=whole).argmax())
    expected = _expected(own, size, whole & (np.arange(len(peers)) != row)[:, None])[row]
    (known,) = np.nonzero(whole[row] & (expected > 0))
    if len(known) < ENOUGH_PERIODS:
        return None
    ratios, length = own[row, known] / expected[known], np.median((times.length[peers] / steps)[:, judged])
    least = thresholds.LEAST_DELAY * length / expected[known].mean()
    slow = slow_stretch(ratios, np.ones(len(known)), least, len(peers))
    if not slow.any():
        return None
    edges = np.zeros(times.periods, bool)
    edges[known[slow]], edges[0], edges[-1] = True, slow[0], slow[-1]
    late = first_to_last(edges) & judged
    amount = job.own[peers[row]] * (1 - 1 / np.median(ratios[slow])) * late
    return Delay(STEADY, peers[[row]], late[None], amount[None], is_for_its_inputs=True)


def _expected(own: Floats, size: Floats, shown: Mask) -> Floats:
    """By the cells that are `shown`; NaN beyond their sizes. Attention's work grows with the square of its input."""
    sizes = np.unique(size[shown])
    if shown.sum() < 2 * ENOUGH_PERIODS or len(sizes) < 2:
        return np.full(own.shape, np.nan)
    curve = Polynomial.fit(size[shown], own[shown], min(len(sizes) - 1, 2))
    return np.where((size >= sizes[0]) & (size <= sizes[-1]), curve(size), np.nan)
