"""A timeline for Perfetto, with a track per rank. The file is valid JSON after every append."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydratron.metrics.timers import Span

_END = b"\n]"


def append_trace(path: Path, spans_by_rank: Sequence[Sequence[Span]]) -> None:
    events: list[dict[str, Any]] = []
    for rank, spans in enumerate(spans_by_rank):
        track = {"pid": rank, "tid": rank}
        events.append({**track, "ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}})
        for span in sorted(spans, key=lambda span: (span.start, -span.seconds)):
            start, end = round(span.start * 1e6), round((span.start + span.seconds) * 1e6)
            events.append(
                {**track, "ph": "X", "name": span.path.split("/")[-1], "ts": start, "dur": end - start}
            )
    size = path.stat().st_size if path.exists() else 0
    if size:
        os.truncate(path, size - len(_END))
    with path.open("ab") as file:
        file.write((",\n" if size else "[\n").encode() + ",\n".join(map(json.dumps, events)).encode() + _END)
