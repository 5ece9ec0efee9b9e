"""What users stored must open in every later release. Never write these fixtures again; add new ones.

format_1/run was saved at step 2 by two ranks with `zero`, on megatron-core 0.16.1, and uninterrupted.jsonl
holds all four steps of the same config. format_1/prepared is the cache entry of format_1/corpus/00.pkl.
format_1/sweep holds the record of one job of `-m +experiment=tiny trainer.steps=2 optim.lr=1e-3,3e-3`.
"""

import pickle
import shutil
from pathlib import Path

import numpy as np
from transformers import AutoModelForCausalLM

from hydratron.checkpoint.export import export
from hydratron.data.entry import read_entry
from hydratron.data.formats import Job
from hydratron.training.sweep_folder import SweepFolder
from hydratron.training.sweep_names import folder_name
from tests.support import assert_same_numbers, read_metrics, reference_loss, train

FIXTURES = Path(__file__).parent.parent / "fixtures/format_1"
SETTINGS = """data=falcon model.vocab_size=257 model.config.hidden_size=8 model.config.intermediate_size=16
model.config.num_hidden_layers=2 model.config.initializer_range=0.04 optim=muon optim.lr=0.01 optim.eps=1e-3
optim.schedule=wsd optim.final_lr_ratio=0 optim.momentum=0.85 trainer.steps=4 trainer.eval_every=2
trainer.global_batch=2"""


def test_a_stored_run_continues(tmp_path):
    run_dir = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    rows = train(run_dir, *SETTINGS.split(), f"data.path={FIXTURES / 'corpus/meta.json'}")
    assert "continuing from step_00000002" in (run_dir / "train.log").read_text()
    assert_same_numbers(rows, read_metrics(FIXTURES, "uninterrupted.jsonl"))


def test_a_stored_checkpoint_exports(tmp_path):
    export(FIXTURES / "run", tmp_path)
    rows = [np.trim_zeros(row, "b") for row in pickle.loads((FIXTURES / "corpus/03.pkl").read_bytes())]
    logged = read_metrics(FIXTURES / "run")[-1]["val/loss"]
    assert abs(reference_loss(AutoModelForCausalLM.from_pretrained(tmp_path), rows).item() - logged) < 1e-5


def test_a_stored_sweep_finds_its_job_again():
    (record,) = SweepFolder(FIXTURES / "sweep").records()
    assert (record.title, record.status, record.step) == ("optim.lr=0.001", "finished", 2)
    assert folder_name(record.settings, record.swept) == record.folder


def test_a_prepared_shard_opens():
    first, last = pickle.loads((FIXTURES / "corpus/00.pkl").read_bytes())
    entry = read_entry(Job(shard=None, folder=FIXTURES / "prepared"))
    assert (entry.tokens.tolist(), entry.row_length) == (first + np.trim_zeros(last, "b"), len(first))
