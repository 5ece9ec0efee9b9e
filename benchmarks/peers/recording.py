"""A peer's settings, and its results in the form of metrics.jsonl."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import TrainerCallback


def read_settings(**defaults):
    return SimpleNamespace(**defaults | json.loads(sys.argv[1]))


class Recorder(TrainerCallback):
    def __init__(self):
        self.rows = []
        self.on_train_begin()

    def on_train_begin(self, *_, **__):
        self._last = time.perf_counter()

    def on_step_end(self, *_, **__):
        row = {"step": len(self.rows) + 1}
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            row["perf/gpu_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
        self._last, before = time.perf_counter(), self._last
        self.rows.append(row | {"time/step": self._last - before})

    def write(self, folder):
        Path(folder, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows))
