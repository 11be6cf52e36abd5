"""All ranks as one trace in Perfetto's own format."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mpiprof.trace.files import replacing
from mpiprof.trace.store import StoredRun
from mpiprof.writers.excerpt import Excerpt, choose
from mpiprof.writers.track_events import TrackEvents


def write_timeline(
    run: StoredRun, path: Path, ranks_of_interest: Sequence[int] = (), steps_of_interest: tuple[int, int] | None = None
) -> list[str]:
    """Writes the run's own timeline, and returns warnings. If all would be too much for a browser, it keeps what
    lies around the ranks (the most important first) and steps of interest."""
    return write_perfetto(choose(run), path)


def write_perfetto(excerpt: Excerpt, path: Path) -> list[str]:
    encoder = TrackEvents()
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(encoder.opening())
        for tables in excerpt.each_rank("Writing the timeline"):
            file.writelines(part if isinstance(part, bytes) else part.data for part in encoder.rank(tables))
    if excerpt.shift_ns:
        return [f"Times in {path.name} are {excerpt.shift_ns} ns later than in the tables: viewers start at 0."]
    return []
