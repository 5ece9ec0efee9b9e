"""Ways to look at a sweep from outside."""

import json
import re
import subprocess
import sys

from tests import support


def quiet(small):
    """Overrides that give the numbers of `support.train(folder, *small)`."""
    return [*support.QUIET, *small]


def job_folder(sweep, part):
    (folder,) = (path for path in sweep.glob(f"*{part}*") if path.is_dir())
    return folder


def job_folders(sweep):
    return sorted(path for path in sweep.iterdir() if path.is_dir() and not path.name.startswith("."))


def logged_steps(sweep, part=""):
    return sum(path.read_bytes().count(b"\n") for path in sweep.glob(f"*{part}*/metrics.jsonl"))


def table(output):
    """The rows of the final table, by its column names."""
    header, *lines = output[output.rindex("rank  val/loss") :].splitlines()
    rows = (re.split(r"  +", line) for line in lines)
    return [dict(zip(header.split(), row, strict=True)) for row in rows if len(row) == 6]


def wandb_records(file):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [json.loads(line) for line in text.splitlines()]
