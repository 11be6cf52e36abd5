"""Tells ranks that are late from ranks that were unlucky, by their own time in each period.

Own time leaves out all waiting, so a rank that only passes a delay on has no more of it than any other. The arrays
here are `[rank][period]`, of peers and of the periods that are being judged.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.blame import lower_median
from mpiprof.analysis.model.spans import Floats, Ints, Mask, first_to_last
from mpiprof.analysis.thresholds import ENOUGH_PERIODS

STEADY, OCCASIONAL, ROTATING = "steady", "occasional", "rotating"
_LONGEST_CYCLE = 24


@dataclass(frozen=True)
class Delay:
    pattern: str
    rows: Ints
    late: Mask  # [row of `rows`][period]
    amount: Floats  # the own time that a cure would take away; the same shape
    is_uneven: bool = False  # no time is extra, and the cure is to share it
    covered: Mask | bool = False  # periods in which another delay of the same rank hides its cause
    is_by_design: bool = False  # a stage always has that much more work than the others
    is_serial: bool = False  # not more work than the others have, but work that they all wait for
    is_for_its_inputs: bool = False  # measured against its peers' whole work on inputs of the same size
    is_upper_bound: bool = False  # its peers' GPUs computed while they waited, and nothing shows for how long

    @property
    def periods(self) -> Mask:
        return np.asarray(self.late.any(axis=0))


def steady_delays(own: Floats, length: Floats, floor_ns: float) -> list[Delay]:
    """Ranks that are slower than their peers in nearly every period of some stretch."""
    least = max(thresholds.LEAST_DELAY * float(np.median(length)), floor_ns)
    usual, delays = _median_of_the_others(own), []
    for row in np.flatnonzero((own - usual).max(axis=1) >= least):
        excess = own[row] - usual[row]
        if len(length) < ENOUGH_PERIODS:
            plain = max(thresholds.PLAIN_DELAY * length.mean(), least, 2 * np.delete(own - usual, row, axis=0).max())
            late = np.full(len(length), excess.min() >= plain)
        else:
            late = slow_stretch(own[row], usual[row], least, len(own))
        if late.any():
            # Cured, it would still vary as its peers do. But a delay may grow with the step's work.
            reach, work = 2 * noise(usual[row]), usual[row] - usual[row, late].mean()
            growth = max(work[late] @ excess[late], 0) / max(work[late] @ work[late], 1) * work
            natural = np.clip(excess - growth - _typical((excess - growth)[late]), -reach, reach)
            amount = excess - natural + natural[late].mean()
            delays.append(Delay(STEADY, np.array([row]), late[None], (np.maximum(amount, 0) * late)[None]))
    # Where most are slow at once, they are the norm.
    is_norm = 2 * np.sum([delay.late[0] for delay in delays], axis=0) > len(own)
    return [delay for delay in delays if 2 * (delay.late[0] & is_norm).sum() <= delay.late.sum()]


def in_two_levels(delay: Delay, steps: Floats) -> list[Delay]:
    """One rank's steady delay as what it has throughout and what it has on top for a while, if that is half as much."""
    late = delay.periods
    each = (delay.amount[0] / steps)[late]
    if len(each) < 2 * ENOUGH_PERIODS:
        return [delay]
    middle = (at_its_best(each) - at_its_best(-each)) / 2
    first, stop = _best_stretch(np.sign(each - middle))
    on_top = np.isin(np.arange(len(late)), np.flatnonzero(late)[first:stop])
    if min(on_top.sum(), (late & ~on_top).sum()) < ENOUGH_PERIODS:
        return [delay]
    lower = _typical(each[~on_top[late]])
    if not slow_stretch(each, np.full(len(each), lower), thresholds.MOST * lower, 1).any():
        return [delay]
    extra = np.maximum(delay.amount - lower * steps, 0) * on_top
    return [
        replace(delay, amount=delay.amount - extra, covered=on_top),
        replace(delay, late=on_top[None], amount=extra),
    ]


def slow_stretch(times: Floats, usual: Floats, least: float, tries: int) -> Mask:
    """Where `times` exceed `usual` by `least` or more, unless chance would do that to one of `tries` series."""
    excess, count = times - usual, len(times)
    spread, late = min(noise(excess), float(excess.std())), np.zeros(len(times), bool)
    reach = max(2 * least, 3 * spread)
    first, stop = _best_stretch(np.clip(excess, -reach, reach) - least / 2)
    size = _typical(excess[first:stop])
    if size < least:
        return late
    edge = max(least / 2, min(size / 2, 3 * spread))
    first, stop = _best_stretch(np.clip(excess, 0, 2 * edge) - edge)

    def differs(part: Floats) -> bool:
        if not len(part) or _typical(part) >= max(least, size / 4):  # A delay may be smaller in steps with less work.
            return False
        return bool((size - np.minimum(part, size + reach).mean()) * math.sqrt(len(part)) > 3 * spread)

    first, stop = first * differs(excess[:first]), stop if differs(excess[stop:]) else count
    stop -= bool(stop - first > 1 and excess[stop - 1] < size / 2 - 3 * spread)
    inside = slice(first, stop)
    # A rank that is only often late is no slower than the others at its best.
    at_its_best = np.quantile(times[inside], 0.2) - np.quantile(usual[inside], 0.2)
    # On a GPU it seems so all the same, since its peers' work then hides behind their waits.
    lull = float(np.quantile(excess[inside], 0.2))
    if lull < least / 2 and excess[inside].mean() - lull > thresholds.SPIKE_SIGMAS * spread:
        return late
    bounded = np.clip(excess[inside], size - reach, size + reach)
    error = max(bounded.std(), spread) / math.sqrt(stop - first)
    sigmas = math.sqrt(2 * math.log(count * tries / thresholds.CHANCE))
    late[inside] = stop - first >= ENOUGH_PERIODS and at_its_best >= least / 2 and bounded.mean() > sigmas * error
    return late


def spikes(own: Floats, length: Floats, floor_ns: float) -> list[Delay]:
    """Delays far above the noise, that come now and then to a few ranks, or else to one rank after another."""
    usual = lower_median(own)
    excess = own - usual
    # The first is too much where a rank is late half of the time, and the second where all ranks vary together.
    deviation = np.abs(own - _median_of_the_others(own))
    spread = min(2.2 * float(np.quantile(deviation, 0.35)), noise(usual) * math.sqrt(len(own) / 2))
    least = max(thresholds.SPIKE_SIGMAS * spread, thresholds.LEAST_DELAY * float(np.median(length)), floor_ns)
    sizes = np.sort(excess[excess > least])
    if len(length) < ENOUGH_PERIODS or not len(sizes):
        return []
    size = float(sizes[np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)])  # of the delays that cost most
    late = excess > max(least, size / 2)
    amount = excess * late
    holders = np.flatnonzero(amount.sum(axis=1) >= thresholds.LEAST_SAVING * length.sum())
    if 0 < len(holders) <= len(own) // 2:
        others = np.delete(excess, holders, axis=0)
        if named := [row for row in holders if _is_its_own(excess[row, late[row]], others, size)]:
            return [Delay(OCCASIONAL, np.array([row]), late[[row]], amount[[row]]) for row in named]
    rows = np.flatnonzero(late.any(axis=1))
    stands_clear = 2 * ((excess > size / 5) & ~late).sum() <= late.sum()
    if len(rows) > 1 and late.any(axis=0).sum() >= ENOUGH_PERIODS and stands_clear:
        return [Delay(ROTATING, rows, late[rows], amount[rows])]
    return []


def uneven_steps(own: Floats, length: Floats) -> list[Delay]:
    """Work that differs from step to step, so that each step lasts as long as its unluckiest rank needs."""
    varying = own - own.mean(axis=1, keepdims=True)
    # By the median, since a few accidents are not unevenness.
    usually = np.median(varying.max(axis=0) - varying.mean(axis=0))
    takes_turns = np.bincount(own.argmax(axis=0)).max() < 0.9 * len(length)
    if len(length) < 2 * ENOUGH_PERIODS or not takes_turns or usually < thresholds.LEAST_SAVING * np.median(length):
        return []
    amount = varying - varying.min(axis=0)
    return [Delay(ROTATING, np.arange(len(own)), amount > amount.mean(axis=0), amount, is_uneven=True)]


def pattern_of(late: Mask, judged: Mask) -> str:
    """Steady if nearly all judged periods from the first late one to the last are late."""
    return STEADY if late.sum() >= thresholds.CLEAR_COVERAGE * (first_to_last(late) & judged).sum() else OCCASIONAL


def at_its_best(times: Floats) -> float:
    """In a tenth of the run, or as it began or ended: a fault may last for nearly all of it."""
    size = min(ENOUGH_PERIODS, len(times))
    blocks = np.median(times[: len(times) // size * size].reshape(-1, size), axis=1)
    return float(min(np.quantile(blocks, 0.1, method="lower"), blocks[0], blocks[-1]))


def on_average(times: Floats) -> float:
    """Over stretches that hold whole cycles of unlike steps; of those the median, which no stall changes."""
    if (most := min(len(times) // 3, _LONGEST_CYCLE)) < 2:
        return float(np.median(times))
    size = min(range(most, most // 2, -1), key=lambda lag: np.abs(times[lag:] - times[:-lag]).mean())
    return float(np.median(np.convolve(times, np.ones(size) / size, "valid")))


def noise(times: Floats) -> float:
    """The standard deviation of a series, from its changes between neighbours."""
    return 1.05 * float(np.median(np.abs(np.diff(times)))) if len(times) > 1 else 0.0


def _typical(values: Floats) -> float:
    """The mean of the middle half."""
    return float(np.sort(values)[len(values) // 4 : len(values) - len(values) // 4].mean())


def _median_of_the_others(own: Floats) -> Floats:
    ordered = np.sort(own, axis=0)
    middles = {(len(own) - 2) // 2, (len(own) - 1) // 2}
    median: Floats = np.mean([np.where(own <= ordered[at], ordered[at + 1], ordered[at]) for at in middles], axis=0)
    return median


def _best_stretch(scores: Floats) -> tuple[int, int]:
    """The start and stop of the stretch with the largest sum."""
    sums = np.append(0, np.cumsum(scores))
    stop = int(np.argmax(sums[1:] - np.minimum.accumulate(sums[:-1]))) + 1
    return int(np.argmin(sums[:stop])), stop


def _is_its_own(delays: Floats, others: Floats, size: float) -> bool:
    """Whether other ranks have nothing like these delays, or so few that chance does not explain it."""
    count, worst_other, ranks = len(delays), float(others.max()), len(others) + 1
    if count < 3:
        return bool(delays.max() >= max(thresholds.STALL_NS / count, 5 * worst_other))
    if float(np.sort(delays)[-3]) >= 3 * worst_other:
        return True
    # Chernoff's bound on the chance that so many of all such delays fall on one rank.
    share = count / (total := count + int((others > size / 2).sum()))
    rest = (1 - share) * math.log(max(1 - share, 1e-12) / (1 - 1 / ranks))
    return share > 1 / ranks and total * (share * math.log(share * ranks) + rest) > math.log(ranks / thresholds.CHANCE)
