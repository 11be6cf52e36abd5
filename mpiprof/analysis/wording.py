"""Figures and lists as findings put them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from mpiprof.analysis.spans import stretches

_MOST_STRETCHES = 6


def duration(ns: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if ns >= size * 0.9995:
            return f"{_figure(ns / size)} {unit}"
    return f"{ns:.0f} ns"


def size(count: float) -> str:
    for unit, step in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= step * 0.9995:
            return f"{_figure(count / step)} {unit}"
    return f"{count:.0f} bytes"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranks(numbers: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0-3, 7`."""
    unique = np.unique(np.fromiter(numbers, np.int64))
    runs = stretches(unique)
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:_MOST_STRETCHES])
    if len(runs) > _MOST_STRETCHES:
        text += f" and {sum(last - first + 1 for first, last in runs[_MOST_STRETCHES:])} more"
    return f"rank{'' if len(unique) == 1 else 's'} {text}"


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 9.95 else f"{value:.1f}".removesuffix(".0")
