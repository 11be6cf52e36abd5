"""One rank's events, ready to be picked by kind and name."""

from __future__ import annotations

import numpy as np
import polars as pl

from mpiprof.analysis.matching import NEVER, ints
from mpiprof.analysis.spans import Ints, Mask, Spans
from mpiprof.trace.store import StoredRun
from mpiprof.trace.tables import GARBAGE_COLLECTION, GPU_KINDS, INPUT, OWN_DOMAIN, OWN_TIME, TRACER_WINDOW

_OWN_RANGES = (OWN_TIME, TRACER_WINDOW, INPUT, GARBAGE_COLLECTION)
_LABELS = ("step", "nvtx", "mpi", "op", "horovod", *GPU_KINDS, "own", *_OWN_RANGES)
_CODES = {label: code for code, label in enumerate(_LABELS)}
_OWN_LABELS = {name: _CODES[name] for name in _OWN_RANGES}


class Events:
    def __init__(self, run: StoredRun, rank: int) -> None:
        kind, name = pl.col("kind"), pl.col("name")
        own = (kind == "nvtx") & pl.col("domain").eq_missing(OWN_DOMAIN)
        label = (
            pl.when(own)
            .then(name.replace_strict(_OWN_LABELS, default=_CODES["own"], return_dtype=pl.Int8))
            .otherwise(kind.replace_strict(_CODES, default=-1, return_dtype=pl.Int8))
        )
        self.table = (
            run.scan("events", [rank])
            .filter(pl.col("start_ns").is_not_null())
            .select(
                pl.col("kind", "name", "track").fill_null(""),
                pl.col("dur_ns").fill_null(0).clip(0),
                pl.col("count").fill_null(1),
                pl.col("unfinished").fill_null(False),
                *("start_ns", "bytes", "step", "thread", "busy_ns", "device"),
                label=label,
            )
            .collect()
        )
        self.start = ints(self.table["start_ns"])
        self.end = self.start + ints(self.table["dur_ns"])
        self._label = self.table["label"].to_numpy()
        self._columns: dict[str, Ints] = {}

    def rows(self, *labels: str) -> Ints:
        """Of the given kinds. mpiprof's own ranges go by their names, and are not among `nvtx`."""
        return np.flatnonzero(np.logical_or.reduce([self._label == _CODES[label] for label in labels]))

    def named(self, rows: Ints, pattern: str) -> Mask:
        if not len(rows):
            return np.zeros(0, bool)
        return self.table["name"].gather(rows).str.contains(pattern).to_numpy()

    def column(self, name: str, rows: Ints) -> Ints:
        if name not in self._columns:
            self._columns[name] = ints(self.table[name])
        return self._columns[name][rows]

    def spans(self, rows: Ints) -> Spans:
        return Spans.of(self.start[rows], self.end[rows])

    def on_steps_thread(self, rows: Ints) -> Mask:
        """True as well where either thread is not known."""
        steps, threads = self.column("thread", self.rows("step")[:1]), self.column("thread", rows)
        if not len(steps) or steps[0] == NEVER:
            return np.ones(len(rows), bool)
        same: Mask = (threads == steps[0]) | (threads == NEVER)
        return same
