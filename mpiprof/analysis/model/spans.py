"""Sets of moments, for counting overlapping events once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Spans:
    """Intervals in order, none touching another."""

    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, starts: Ints, ends: Ints) -> Spans:
        if not (keep := ends > starts).all():
            starts, ends = starts[keep], ends[keep]
        if not len(starts):
            return cls(starts, ends)
        if (starts[1:] < starts[:-1]).any():
            order = np.argsort(starts, kind="stable")
            starts, ends = starts[order], ends[order]
        if (starts[1:] > ends[:-1]).all():  # as one thread's calls are
            return cls(starts, ends)
        reach = np.maximum.accumulate(ends)
        breaks = np.flatnonzero(starts[1:] > reach[:-1])
        return cls(np.append(starts[0], starts[breaks + 1]), np.append(reach[breaks], reach[-1]))

    @classmethod
    def none(cls) -> Spans:
        return cls(np.empty(0, np.int64), np.empty(0, np.int64))

    @classmethod
    def union(cls, parts: Iterable[Spans]) -> Spans:
        every = [cls.none(), *parts]
        return cls.of(np.concatenate([part.starts for part in every]), np.concatenate([part.ends for part in every]))

    def __len__(self) -> int:
        return len(self.starts)

    def __or__(self, other: Spans) -> Spans:
        if not self or not other:
            return self or other
        return Spans.of(np.concatenate([self.starts, other.starts]), np.concatenate([self.ends, other.ends]))

    def __sub__(self, other: Spans) -> Spans:
        if not self or not other:
            return self
        edges = np.sort(np.concatenate([self.starts, self.ends, other.starts, other.ends]))
        starts, ends = edges[:-1], edges[1:]
        keep = (self.within(starts, ends) > 0) & (other.within(starts, ends) == 0)
        return Spans.of(starts[keep], ends[keep])

    def __and__(self, other: Spans) -> Spans:
        return self - (self - other)

    @property
    def total_ns(self) -> int:
        return int(self._lengths_before[-1])

    def within(self, starts: Ints, ends: Ints) -> Ints:
        """How much of each given interval is covered."""
        if not self:
            return np.zeros(len(starts), np.int64)
        return self._before(ends) - self._before(starts)

    def holds(self, times: Ints) -> Mask:
        return self.within(times, times + 1) > 0

    @cached_property
    def _lengths_before(self) -> Ints:
        return np.append(0, np.cumsum(self.ends - self.starts))

    def _before(self, times: Ints) -> Ints:
        latest = np.maximum(np.searchsorted(self.starts, times, side="right") - 1, 0)
        inside = np.maximum(np.minimum(times, self.ends[latest]) - self.starts[latest], 0)
        covered: Ints = self._lengths_before[latest] + inside
        return covered


def stretches(numbers: Ints, lasts: Ints | None = None) -> list[tuple[int, int]]:
    """The first and last of each unbroken run of `numbers`, each of which may itself reach to its entry in `lasts`."""
    runs = Spans.of(numbers, (numbers if lasts is None else lasts) + 1)
    return list(zip(runs.starts.tolist(), (runs.ends - 1).tolist(), strict=True))


def first_to_last(chosen: Mask) -> Mask:
    """The chosen, and all that lie between them."""
    between: Mask = np.logical_or.accumulate(chosen) & np.logical_or.accumulate(chosen[::-1])[::-1]
    return between
