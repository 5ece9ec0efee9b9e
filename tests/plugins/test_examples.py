"""Each example, by the command at its top, on two ranks."""

import ast
import math
import shlex

import pytest
import yaml

from hydratron import api
from tests.support import QUIET, ROOT, SMALL_MODEL, command, read_metrics, train, wandb_records

BRIEF = [*SMALL_MODEL[1:-1], "trainer.steps=12", "trainer.eval_batches=1", "distributed.nproc=2"]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_learns(path, tmp_path, monkeypatch):
    assert len(path.read_text().splitlines()) <= 60
    monkeypatch.chdir(ROOT)
    typed = ast.get_docstring(ast.parse(path.read_text())).partition("\npython ")[2]
    program, *overrides = shlex.split(typed.replace("\\\n", " "))
    if program == "train.py":
        rows = train(tmp_path, *overrides, *BRIEF, "trainer.precision=auto")
    else:
        status, output = command(tmp_path, *QUIET, *BRIEF, script=program)
        assert status == 0 and "muon: " in output and "A function" in output, output
        rows = read_metrics(tmp_path / "muon")
    assert math.isfinite(rows[-1]["val/loss"]) and rows[-1]["train/loss"] < rows[0]["train/loss"]


def test_wandbs_agent_drives_a_run(small, tmp_path):
    """The command and the variables are made by the agent's own code, as it would from a server's answer."""
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
    from wandb.sdk.lib.config_util import save_config_file_from_dict

    sweep = yaml.safe_load((ROOT / "examples/wandb_sweep.yaml").read_text())
    values = {"optim.lr": 2e-05, "optim.schedule": "cosine"}
    assert values.keys() == sweep["parameters"].keys() and sweep["command"][-1] == "${args}"
    values |= {"optim.clip": None, "trainer.recompute": True, "model.config.hidden_act": "gelu"}
    chosen = {key: {"value": value} for key, value in values.items()}
    save_config_file_from_dict(str(tmp_path / "chosen.yaml"), chosen)
    env = {
        "WANDB_SWEEP_ID": "sweep1",
        "WANDB_RUN_ID": "agent1",
        "WANDB_SWEEP_PARAM_PATH": f"{tmp_path}/chosen.yaml",
    }
    arguments = [*QUIET, *small, "wandb.mode=offline", *create_sweep_command_args({"args": chosen})["args"]]
    status, output = command(sweep["command"][-2], *arguments, f"run_dir={tmp_path}/run", env=env)
    assert status == 0, output
    assert max(row["train/lr"] for row in read_metrics(tmp_path / "run")) == 2e-05
    records = str(wandb_records(tmp_path / "run"))
    assert all(each in records for each in ("agent1", "sweep1", sweep["metric"]["name"]))
    assert '"id": "agent1"' in (tmp_path / "run/run.json").read_text()


def test_the_api_takes_an_experiment_of_the_users_and_words_its_refusals(small, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\ntrainer: {stop_at: 2}\n")
    cfg = api.compose("+experiment=mine", *QUIET, *small, f"run_dir={tmp_path}/a=b", config_dir=tmp_path)
    outcome = api.train(cfg)
    assert (outcome.step, outcome.finished, len(api.load_metrics(tmp_path / "a=b"))) == (2, False, 2)
    with pytest.raises(api.UserError, match=r"Did you mean trainer\.steps"):
        api.compose("trainer.stepz=1")
    with pytest.raises(api.UserError, match="is no override"):
        api.compose(["trainer.steps=1"])
