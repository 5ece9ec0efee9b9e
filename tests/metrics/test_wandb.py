"""What wandb really got, read back from its offline files."""

import select
import socket
import subprocess
import sys
import threading

import psutil
import pytest
import wandb
from wandb.sdk.lib import wbauth

from hydratron.metrics.wandb_account import has_credentials, own_mode, own_project
from hydratron.train.monitor import Monitor
from tests.support import command, snapshot, train, wandb_records


def of_type(records, kind):
    return [record[kind] for record in records if record["type"] == kind]


def test_every_row_and_the_config_arrive_under_one_id_across_a_resume(small, tmp_path):
    for stop in 3, 6:
        rows = train(tmp_path, *small, "wandb.mode=offline", "wandb.project=demo", f"trainer.stop_at={stop}")
    records = [record for file in wandb_records(tmp_path) for record in file]
    history = [entry["item"] for entry in of_type(records, "history")]
    assert [item["step"] for item in history] == [1, 2, 3, 4, 5, 6]
    for item, row in zip(history, rows, strict=True):
        assert {key: value for key, value in item.items() if not key.startswith("_")} == pytest.approx(row)
    runs = of_type(records, "run")
    assert len({(run["run_id"], run["project"]) for run in runs}) == 1
    assert runs[0]["project"] == "demo"
    assert all(run["resume"] for run in runs)  # so that syncing appends
    assert runs[0]["config"]["update"]["model"]["config"]["hidden_size"] == 32


@pytest.fixture(autouse=True)
def settings_are_read_anew():
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture
def no_account(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")


@pytest.mark.parametrize("mode", ["auto", "online"])
def test_without_credentials_it_stays_offline_and_says_how_to_sync(mode, no_account, small, tmp_path, capsys):
    train(tmp_path, *small, f"wandb.mode={mode}")
    (start,) = tmp_path.glob("wandb/offline-run-*")
    upload = capsys.readouterr().out.split("To upload: ")[1].splitlines()[0]
    echoed = subprocess.check_output(upload.replace("do wandb", "do echo"), shell=True, text=True)
    assert echoed == f"sync {start}\n"


def test_an_offline_run_sends_nothing(no_account, small, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_ERROR_REPORTING", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        code, output = command(*small, f"run_dir={tmp_path}/run")
        assert code == 0 and "wandb: offline" in output, output
        assert select.select([server], [], [], 0)[0] == []


@pytest.mark.parametrize("host", [None, "http://127.0.0.1:9"])
def test_credentials_are_found_where_wandb_login_puts_them(host, no_account, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_BASE_URL")
    if host:  # as `wandb login --host` stores it
        (tmp_path / "config").mkdir()
        (tmp_path / "config/settings").write_text(f"[default]\nbase_url = {host}\nproject = ours\n")
    assert not has_credentials()
    wbauth.write_netrc_auth(host=host or wandb.Settings().base_url, api_key="k" * 40)
    assert has_credentials()
    assert own_project() == ("ours" if host else "hydratron")


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandbs_own_switches_are_followed(mode, no_account):
    subprocess.run([sys.executable, "-m", "wandb", mode], check=True, capture_output=True)
    assert own_mode() == mode


def test_no_row_is_lost_when_a_signal_ends_wandbs_service(small, tmp_path, monkeypatch):
    real_log, real_run_log, sent = Monitor.log, wandb.Run.log, threading.Semaphore(0)

    def log(self, *arguments):
        real_log(self, *arguments)
        if self._progress.step <= 3:
            assert sent.acquire(timeout=60)
        if self._progress.step == 3:
            (service,) = (child for child in psutil.Process().children() if "wandb-core" in child.name())
            service.terminate()
            service.wait(60)

    def run_log(self, row):
        real_run_log(self, row)
        self.summary.get("step")  # a question, answered once the service has the row
        sent.release()

    monkeypatch.setattr(Monitor, "log", log)
    monkeypatch.setattr(wandb.Run, "log", run_log)
    train(tmp_path, *small, "wandb.mode=offline")
    records = [record for file in wandb_records(tmp_path) for record in file]
    assert [entry["item"]["step"] for entry in of_type(records, "history")] == [1, 2, 3, 4, 5, 6]
    assert "wandb failed" not in (tmp_path / "train.log").read_text()


def test_the_key_reaches_no_file(small, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "5ec4e7" * 6 + "abcd")
    train(tmp_path, *small, "wandb.mode=offline")
    assert [path for path, content in snapshot(tmp_path).items() if key.encode() in content] == []


@pytest.mark.parametrize("failing", ["wandb.init", "wandb.Run.log"])
def test_a_wandb_failure_never_stops_training(failing, small, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("wandb broke")

    monkeypatch.setattr(failing, fail)
    assert len(train(tmp_path, *small, "wandb.mode=offline")) == 6
    assert "wandb broke" in (tmp_path / "train.log").read_text()
