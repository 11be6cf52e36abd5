"""Readable names for kernels, and the same track names from every format."""

import polars as pl

# The demangler recurses on the C stack, and back-references let its output grow exponentially.
_MAX_MANGLED_CHARS = 8192


def demangled(names: pl.Series) -> pl.Series:
    distinct = names.unique()
    mangled = distinct.filter(distinct.str.contains(r"^_Z[\w.$]+$") & (distinct.str.len_bytes() <= _MAX_MANGLED_CHARS))
    if mangled.is_empty():
        return names
    import pydemumble  # type: ignore[import-untyped, unused-ignore]

    return names.replace({name: pydemumble.demangle(name) or name for name in mangled})


def stream_track() -> pl.Expr:
    return pl.format(
        "GPU {} stream {}", *(pl.col(name).cast(pl.String).fill_null("?") for name in ("device", "stream"))
    )


def listed(values: pl.Series) -> str | None:
    """The distinct values, with commas between them."""
    return ",".join(values.drop_nulls().unique().sort().cast(pl.String)) or None
