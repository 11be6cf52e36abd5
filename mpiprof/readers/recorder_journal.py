"""Loads one of the recorder's mapped files, which may still be written to, into columns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt
import polars as pl

from mpiprof.recorder import layout

_RECORD = np.dtype(list(zip(layout.Record._fields, ("<u2", "<u2", "<u4", "<i4", "<i4", *["<i8"] * 4), strict=True)))
_LATEST_PLAUSIBLE_NS = 2**61


@dataclass(frozen=True)
class Journal:
    header: layout.Header
    records: pl.DataFrame  # layout.Record's fields, `thread`, and `text` for ranges and marks; each thread's in order
    damaged_chunks: int

    def gap_between(self, start_ns: pl.Expr, end_ns: pl.Expr) -> pl.Expr:
        """Whether records may have been dropped between the two times."""
        header = self.header
        if not header.dropped_until_ns:
            return pl.lit(False)
        return (start_ns <= header.dropped_until_ns) & (end_ns >= header.dropped_from_ns)


def read_journal(path: Path) -> Journal | None:
    header = layout.read_header(path)
    if header is None or max(header.dropped_from_ns, header.dropped_until_ns) > _LATEST_PLAUSIBLE_NS:
        return None
    size = max(path.stat().st_size - header.header_bytes, 0)
    chunks = np.zeros((-(-size // layout.CHUNK_BYTES), layout.CHUNK_RECORDS), _RECORD)
    with path.open("rb") as file:
        file.seek(header.header_bytes)
        file.readinto(chunks.reshape(-1)[: size // _RECORD.itemsize].view(np.uint8).data)
    first = chunks[:, 0]
    (used,) = np.nonzero(first["type"] == layout.CHUNK)
    damaged = np.count_nonzero(first["type"] > layout.CHUNK) + max(header.chunks - size // layout.CHUNK_BYTES, 0)
    in_order = used[np.argsort(first["link"][used])]
    # As plain rows of words, which NumPy copies many times faster than structured ones.
    words = chunks.view(np.int64).reshape(len(chunks), layout.CHUNK_RECORDS, _RECORD.itemsize // 8)
    rows = (in_order[:, None] * layout.CHUNK_RECORDS + np.arange(layout.CHUNK_RECORDS))[chunks["type"][in_order] != 0]
    records = words.reshape(-1, words.shape[2]).take(rows, axis=0).view(_RECORD).ravel()
    kind = pl.col("type")
    frame = pl.DataFrame({name: np.ascontiguousarray(records[name]) for name in layout.Record._fields})
    frame = frame.with_columns(
        thread=pl.when(kind.is_in([layout.CHUNK, layout.THREAD])).then("peer").forward_fill(),
        text=_texts(records),
    ).filter(kind > layout.TEXT)
    start, end = pl.col("start_ns"), pl.col("end_ns")
    sound = frame.filter(
        start.is_between(1, _LATEST_PLAUSIBLE_NS), (end == 0) | end.is_between(start, _LATEST_PLAUSIBLE_NS)
    )
    return Journal(header, sound, int(damaged) + (len(sound) < len(frame)))


def _texts(records: npt.NDArray[np.void]) -> pl.Series:
    """A name begins in its range's record, and goes on in the TEXT records after it."""
    types = records["type"]
    raw = records.view(np.uint8).reshape(-1, _RECORD.itemsize)[:, layout.TEXT_OFFSET :]
    (heads,) = np.nonzero(types != layout.TEXT)
    following = np.diff(heads, append=len(types)) - 1
    named = np.isin(types[heads], (layout.RANGE, layout.MARK))
    texts = pl.repeat(None, len(types), dtype=pl.UInt32, eager=True)
    names: list[str] = []
    for more in np.unique(following[named]):
        rows = heads[named & (following == more)]
        parts = [raw[rows, : layout.FIRST_TEXT_BYTES], *(raw[rows + 1 + i] for i in range(more))]
        joined = np.ascontiguousarray(np.hstack(parts))
        encoded = pl.Series(joined.view(f"S{joined.shape[1]}").ravel())
        distinct = encoded.unique()
        texts.scatter(rows, encoded.replace_strict(distinct, np.arange(len(distinct)) + len(names)))
        names += [name.rstrip(b"\0").decode(errors="replace") for name in distinct]
    return pl.Series(names, dtype=pl.String).gather(texts)
