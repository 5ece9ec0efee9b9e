"""Survey every causal language model that transformers registers: python -m tests.survey [MODEL_TYPE ...]"""

import contextlib
import io
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

os.environ |= {"WANDB_MODE": "offline", "OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "critical"}

from hydratron.engine.env import import_megatron

import_megatron()

import hydratron.model.hf.chunk  # noqa: E402 (once, and not in each forked worker)
import hydratron.train.recipe  # noqa: E402, F401
from tests.survey.checks import TYPES, survey  # noqa: E402


def outcome(model_type):
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(out := io.StringIO()):
        os.environ["HYDRATRON_CACHE"] = f"{scratch}/cache"
        try:
            with contextlib.redirect_stderr(out):
                result = survey(model_type, Path(scratch))
        except BaseException:
            return model_type, "FAILS", traceback.format_exc(limit=-3)
    notes = dict.fromkeys(re.findall(r"^(?:NEEDS|transformers backend,) .*", out.getvalue(), re.MULTILINE))
    return model_type, *(("passes", "; ".join(notes)) if result == "passes" else ("refused", result))


if __name__ == "__main__":
    counts = Counter()
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for model_type, verdict, note in pool.imap(outcome, sys.argv[1:] or TYPES):
            counts[verdict] += 1
            print(f"{model_type:28} {verdict:8} {note}", flush=True)
    print(", ".join(f"{verdict}: {count}" for verdict, count in counts.items()))
    sys.exit(bool(counts["FAILS"]))
