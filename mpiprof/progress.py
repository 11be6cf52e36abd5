"""Progress of long work, shown only on a terminal."""

import sys
from collections.abc import Collection, Iterable
from typing import TypeVar

T = TypeVar("T")


def tracked(items: Collection[T], description: str) -> Iterable[T]:
    """`items`, with a bar on stderr that goes away at the end."""
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total=len(items), console=Console(stderr=True), transient=True)
