"""hydratron report: one HTML page for runs and sweeps."""

import os
from pathlib import Path

from hydratron.errors import UserError
from hydratron.report.page import is_report, render
from hydratron.report.runs import find_runs, read_runs


def run(run_dirs: list[Path], output: Path | None) -> None:
    folders = find_runs(run_dirs)
    output = output or (run_dirs[0] if len(run_dirs) == 1 else Path()) / "report.html"
    if output.is_file() and output.stat().st_size and not is_report(output):
        raise UserError(f"{output} exists and is not a report; name another file with -o")
    if output.is_dir() or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise UserError(f"{output} cannot be written; with -o, name a file in a folder that you can write to")
    output.write_text(render(read_runs(folders)), encoding="utf-8", errors="replace")
    print(f"wrote {output} ({len(folders)} run{'s' * (len(folders) > 1)})")
