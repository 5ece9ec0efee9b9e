"""The workspace, built offline, against the keys of a real run. No test reaches a server."""

import json
from dataclasses import replace
from functools import partial

import pytest
import wandb

from hydratron.cli.commands import dashboard
from hydratron.config.compose import compose, flatten
from hydratron.errors import UserError
from hydratron.launch import local
from hydratron.launch.launcher import run_rank
from hydratron.report.history import KEYS
from hydratron.report.views import VIEWS
from hydratron.report.workspace import build_workspace
from hydratron.run.job import TrainingJob
from hydratron.run.stopping import StopRequest
from tests import support


def rank_with_a_known_peak(job, stop, store):
    """MFU is logged only for a device whose peak is known, which no CPU's is."""
    from hydratron.engine.env import init_env

    init_env()

    from hydratron.train import trainer

    real = trainer.workload
    trainer.workload = lambda *values, **named: replace(real(*values, **named), peak_tflops=1.0)
    return run_rank(job, stop, store)


def test_each_panels_keys_are_logged_by_a_real_run(tmp_path, small):
    callback = ["callbacks.a._target_=hydratron.api.Callback"]
    cfg = compose([*support.QUIET, *small, "trainer.steps=2", *support.layout("nproc=2 pp=2"), *callback])
    local.run_ranks(partial(rank_with_a_known_peak, TrainingJob(cfg, tmp_path)), 2, 0, StopRequest())
    logged, settings = set(support.read_metrics(tmp_path)[-1]), dict(flatten(cfg.stored()))

    spec = json.loads(
        build_workspace("team", "project", "view")._to_model().spec.model_dump_json(by_alias=True)
    )
    sections = spec["section"]["panelBankConfig"]["sections"]
    panels = [panel["config"] for section in sections for panel in section["panels"]]
    charts = [panel for panel in panels if panel.get("metrics")]
    assert [chart["chartTitle"] for chart in charts] == [view.title for view in VIEWS]
    for chart in charts:
        assert {chart.get("xAxis") or "step", *chart["metrics"]} <= logged, chart["chartTitle"]
    columns = [column["accessor"] for panel in panels for column in panel.get("columns") or ()]
    assert len(columns) > 1
    for source, key in (column.split(":") for column in columns):
        assert key.replace(".value", "") in {"config": settings, "summary": logged}[source]
    assert set(KEYS) <= logged  # all that the report reads


def test_without_credentials_it_fails_without_a_prompt(tmp_path):
    nobody = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "none"), "WANDB_IDENTITY_TOKEN_FILE": ""}
    status, output = support.hydratron("dashboard", env=nobody, cwd=tmp_path)
    assert status == 1 and output.startswith("error: wandb has no credentials") and "wandb login" in output


def test_offline_mode_is_respected(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    wandb.teardown()  # it reads its variables once
    with pytest.raises(UserError, match="wandb is set to offline"):
        dashboard.run(None, None, "Hydratron", dry_run=False)


def test_a_dry_run_lists_the_panels(capsys):
    dashboard.run(None, None, "Hydratron", dry_run=True)
    output = capsys.readouterr().out
    assert all(view.title in output for view in VIEWS)
