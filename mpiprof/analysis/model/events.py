"""One rank's events, ready to be picked by kind and name."""

from __future__ import annotations

import numpy as np
import polars as pl

from mpiprof.analysis.model.matching import NEVER, ints
from mpiprof.analysis.model.spans import Ints, Mask, Spans
from mpiprof.probe.protocol import LOOP
from mpiprof.trace.meaning import is_from_window
from mpiprof.trace.store import StoredRun
from mpiprof.trace.tables import GARBAGE_COLLECTION, INPUT, KINDS, OWN_DOMAIN, OWN_TIME, SAMPLES, TRACER_WINDOW
from mpiprof.trace.texts import coded, without_null_texts

_NO_SAMPLES = pl.DataFrame(schema=SAMPLES).select("start_ns", "dur_ns", "phase", "running", "function", "file", "line")
_OWN_RANGES = (OWN_TIME, TRACER_WINDOW, INPUT, GARBAGE_COLLECTION)
_LABELS = (*KINDS, "own", *_OWN_RANGES)
_CODES = {label: code for code, label in enumerate(_LABELS)}
_OWN_LABELS = {name: _CODES[name] for name in _OWN_RANGES}


class Events:
    def __init__(self, run: StoredRun, rank: int) -> None:
        table = (
            run.scan("events", [rank])
            .select(
                pl.col("kind", "name", "track", "operation").cast(pl.Categorical),
                pl.col("dur_ns").fill_null(0).clip(0),
                pl.col("count").fill_null(1),
                pl.col("unfinished").fill_null(False),
                *("start_ns", "bytes", "step", "thread", "busy_ns", "device", "id", "background", "enqueue_ns"),
                in_window=is_from_window(),
                own=pl.col("domain").eq_missing(OWN_DOMAIN),
            )
            .collect()
        )
        table = table.drop_nulls("start_ns") if table["start_ns"].has_nulls() else table
        self.table = without_null_texts(table, "kind", "name", "track", "operation")
        self.start = ints(self.table["start_ns"])
        self.end = self.start + ints(self.table["dur_ns"])
        names, self.name_codes = coded(self.table["name"])
        self._names = pl.Series(names, dtype=pl.String)
        kinds, kind_codes = coded(self.table["kind"])
        self._label = np.array([_CODES.get(kind, -1) for kind in kinds], np.int8)[kind_codes]
        own = np.flatnonzero((self._label == _CODES["nvtx"]) & self.table["own"].to_numpy())
        own_labels = np.array([_OWN_LABELS.get(name, _CODES["own"]) for name in names], np.int8)
        self._label[own] = own_labels[self.name_codes[own]]
        self._operations, self._operation_codes = coded(self.table["operation"])
        self._columns: dict[str, Ints] = {}
        has_summaries = run.paths("steps", [rank])
        self.summaries = run.scan("steps", [rank]).sort("start_ns").collect() if has_summaries else pl.DataFrame()
        # Of the loop's thread.
        self.samples = _NO_SAMPLES
        if run.paths("samples", [rank]):
            self.samples = run.scan("samples", [rank]).filter(role=LOOP).select(_NO_SAMPLES.columns).collect()

    def rows(self, *labels: str) -> Ints:
        """Of the given kinds. mpiprof's own ranges go by their names, and are not among `nvtx`."""
        return np.flatnonzero(np.logical_or.reduce([self._label == _CODES[label] for label in labels]))

    def named(self, rows: Ints, pattern: str) -> Mask:
        if not len(rows):
            return np.zeros(0, bool)
        matches: Mask = self._names.str.contains(pattern).to_numpy()[self.name_codes[rows]]
        return matches

    def doing(self, rows: Ints, *operations: str) -> Mask:
        wanted: Mask = np.array([each in operations for each in self._operations], bool)[self._operation_codes[rows]]
        return wanted

    def in_background(self, rows: Ints) -> Mask:
        return self.table["background"].to_numpy()[rows]

    def texts(self, column: str, rows: Ints) -> pl.Series:
        return self.table[column].gather(rows).cast(pl.String)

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
