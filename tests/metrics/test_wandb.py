"""What wandb really got, read back from its offline files."""

import pytest

from hydratron.metrics.wandb_sink import has_credentials
from tests.support import snapshot, train, wandb_records


def of_type(records, kind):
    return [record[kind] for record in records if record["type"] == kind]


def test_every_row_and_the_config_arrive_under_one_id_across_a_resume(small, tmp_path):
    for stop in 3, 6:
        rows = train(tmp_path, *small, "wandb.mode=offline", "wandb.project=demo", f"trainer.stop_at={stop}")
    records = [record for file in wandb_records(tmp_path) for record in file]
    history = [entry["item"] for entry in of_type(records, "history")]
    assert [item["_step"] for item in history] == [1, 2, 3, 4, 5, 6]
    for item, row in zip(history, rows, strict=True):
        assert {key: value for key, value in item.items() if not key.startswith("_")} == pytest.approx(row)
    runs = of_type(records, "run")
    assert len({(run["run_id"], run["project"]) for run in runs}) == 1
    assert runs[0]["project"] == "demo"
    assert runs[0]["config"]["update"]["model"]["config"]["hidden_size"] == 32


@pytest.fixture
def no_account(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")


@pytest.mark.parametrize("mode", ["auto", "online"])
def test_without_credentials_it_stays_offline_and_says_how_to_sync(mode, no_account, small, tmp_path, capsys):
    train(tmp_path, *small, f"wandb.mode={mode}")
    assert f"wandb sync {tmp_path}/wandb" in capsys.readouterr().out
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


def test_credentials_are_found_where_wandb_login_puts_them(no_account, tmp_path):
    assert not has_credentials()
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:9\n  login user\n  password {'k' * 40}\n")
    assert has_credentials()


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
