"""How release 0.1 made its rows, for the runs that it began: a run stays on the stream that it started with.

A source follows these rules if its saved position says so. They read every file of a folder, hold out the
corpus's end, add no beginning-of-text token, and take a conversation as the template renders it whole.
"""

from typing import Any

SourceState = dict[str, Any]


def is_legacy(saved: SourceState | None) -> bool:
    """Format 1 of the data position has no such key."""
    return saved is not None and saved.get("legacy", True)


def began_as_legacy(position: dict[str, Any]) -> bool:
    return any(map(is_legacy, position["sources"].values()))


def migrated(saved: SourceState) -> SourceState:
    """A source's state in the current format, whichever it was saved in."""
    unrecorded = dict.fromkeys(("reach", "used_sizes", "used_samples", "validation"))
    return {"legacy": True, "prefix": [], "ignore_keys": None} | unrecorded | saved
