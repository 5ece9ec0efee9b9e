"""What users stored must open in every later release. Never write these fixtures again; add new ones.

format_1/run was saved at step 2 by two ranks with `zero`, on megatron-core 0.16.1, and uninterrupted.jsonl
holds all four steps of the same config. format_1/prepared is the cache entry of format_1/corpus/00.pkl.
format_1/sweep holds the record of one job of `-m +experiment=tiny trainer.steps=2 optim.lr=1e-3,3e-3`.

format_1/mixed holds a sweep of one job, stopped at step 7, and the metrics of its jobs without interruption.
Its data meets what has changed since: a beginning-of-text token, splits, a held-out tail, validation counted
in batches, dropped reasoning, unread keys and a conversation that is too long.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from hydratron.checkpoint.export import export
from hydratron.cli.commands import batch
from hydratron.config.data import DataConfig
from hydratron.data import Corpus, load_tokenizer
from hydratron.data.cache.entry import read_entry
from hydratron.data.formats import Job
from hydratron.errors import UserError
from hydratron.run.checkpoints import checksum
from hydratron.sweeps.folder import SweepFolder
from hydratron.sweeps.names import folder_name
from tests.support import assert_same_numbers, command, read_metrics, reference_loss, train

FIXTURES = Path(__file__).parent.parent / "fixtures/format_1"
SETTINGS = """data=falcon model.vocab_size=257 model.config.hidden_size=8 model.config.intermediate_size=16
model.config.num_hidden_layers=2 model.config.initializer_range=0.04 optim=muon optim.lr=0.01 optim.eps=1e-3
optim.schedule=wsd optim.final_lr_ratio=0 optim.momentum=0.85 trainer.steps=4 trainer.eval_every=2
trainer.global_batch=2"""


def test_a_stored_run_continues(tmp_path):
    run_dir = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    rows = train(run_dir, *SETTINGS.split(), f"data.path={FIXTURES / 'corpus/meta.json'}")
    assert "continuing from step_00000002" in (run_dir / "train.log").read_text()
    assert_same_numbers(rows, read_metrics(FIXTURES, "uninterrupted.jsonl"), unrecorded=["val/tokens"])


def test_a_stored_checkpoint_exports(tmp_path):
    export(FIXTURES / "run", tmp_path)
    rows = [np.trim_zeros(row, "b") for row in pickle.loads((FIXTURES / "corpus/03.pkl").read_bytes())]
    logged = read_metrics(FIXTURES / "run")[-1]["val/loss"]
    assert abs(reference_loss(AutoModelForCausalLM.from_pretrained(tmp_path), rows).item() - logged) < 1e-5


def test_a_stored_sweep_finds_its_job_again():
    (record,) = SweepFolder(FIXTURES / "sweep").records()
    assert (record.title, record.status, record.step) == ("optim.lr=0.001", "finished", 2)
    assert folder_name(record.settings, record.swept) == record.folder


@pytest.fixture
def mixed(tmp_path):
    return shutil.copytree(FIXTURES / "mixed", tmp_path / "mixed")


@pytest.mark.slow
def test_a_stored_sweep_goes_on_and_grows_on_the_stream_that_it_began_with(mixed, capsys):
    sweep = "-m", "--config-dir", "conf", "+experiment=mixed", "optim.lr=0.01,0.03", "run_dir=sweep"
    for settings in ["trainer.stop_at=12"], [], []:
        status, output = command(*sweep, *settings, cwd=mixed)
        assert status == 0 and "began under release 0.1" in output, output
    assert output.count("already finished") == 2
    for rate in "0.01", "0.03":
        (job,) = mixed.glob(f"sweep/*lr-{rate}*")
        expected = read_metrics(mixed, f"uninterrupted-{rate}.jsonl")
        assert_same_numbers(read_metrics(job), expected, unrecorded=["val/tokens"])
    batch.run(job, 1, full=True)
    assert "sample 0 [" in capsys.readouterr().out


def test_a_stored_position_takes_a_new_corpus_back_to_its_rules(mixed):
    state = json.loads(next(mixed.glob("sweep/*/checkpoints/*/hydratron.json")).read_text())
    cfg = DataConfig.model_validate(
        json.loads(json.dumps(state["config"]["data"]).replace("/data/mixed", str(mixed)))
    )
    with Corpus(cfg, tokenizer=load_tokenizer(cfg.tokenizer), vocab_size=99, seed=0) as corpus:
        stream = corpus.stream(1)
        with pytest.raises(UserError, match="should not be imitated"):
            next(stream)
        stream.load_state_dict(state["data"])
        digests = [next(stream).digest for _ in range(23)]
    assert digests[2::5] == [
        row["data/batch_hash"] for row in read_metrics(mixed, "uninterrupted-0.01.jsonl")[1:]
    ]


def test_a_stored_config_exports_as_the_model_that_was_trained(tmp_path):
    """That release copied these fields into its checkpoints without following them."""
    checkpoint = shutil.copytree(FIXTURES / "run/checkpoints/step_00000002", tmp_path / "checkpoint")
    path, sums = checkpoint / "hf/config.json", checkpoint / "checksums.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"is_causal": False, "pad_token_id": 300}))
    sums.write_text(json.dumps(json.loads(sums.read_text()) | {"hf/config.json": checksum(path)}))
    export(checkpoint, tmp_path / "out")
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "out").config
    assert (getattr(config, "is_causal", True), config.pad_token_id) == (True, 300 - 257)


def test_a_stored_run_with_a_partial_rope_override_continues(tmp_path):
    """That release stored the override with the theta that transformers had filled in."""
    run_dir = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    path, sums = (
        run_dir / "checkpoints/step_00000002" / name for name in ("hydratron.json", "checksums.json")
    )
    state = json.loads(path.read_text())
    state["config"]["model"]["config"]["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0}
    path.write_text(json.dumps(state))
    sums.write_text(json.dumps(json.loads(sums.read_text()) | {path.name: checksum(path)}))
    run = *SETTINGS.split(), f"data.path={FIXTURES / 'corpus/meta.json'}"
    assert len(train(run_dir, *run, "+model.config.rope_parameters.rope_type=default")) == 4
    assert "changed model.config" not in (run_dir / "train.log").read_text()


def test_a_prepared_shard_opens():
    first, last = pickle.loads((FIXTURES / "corpus/00.pkl").read_bytes())
    entry = read_entry(Job(shard=None, folder=FIXTURES / "prepared"))
    assert (entry.tokens.tolist(), entry.row_length) == (first + np.trim_zeros(last, "b"), len(first))
