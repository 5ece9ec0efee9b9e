"""What a sweep settles before any training. None of it may import torch."""

import pytest

from tests import support
from tests.sweeps.sweeping import job_folders, table


@pytest.fixture
def command(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")

    def run(*arguments, **env):
        status, output = support.command(*arguments, cwd=tmp_path, env=env | {"PYTHONPATH": str(tmp_path)})
        assert "torch was imported" not in output and "Traceback" not in output, output
        return status, output

    return run


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ("-m run_dir=a,b", {}, "run_dir cannot be swept"),
        ("-m seed=1,2", {"RANK": "0", "WORLD_SIZE": "2"}, "torchrun or srun"),
        ("-m data.path=s3://a:1@b/c,s3://a:2@b/c", {}, "differ only in credentials"),
        ("-m hydra/launcher=slurm", {"PATH": ""}, "sbatch is not on the PATH"),
        ("hydra/launcher=slurm", {}, "only with -m"),
        ("-m hydra/launcher=slurm hydra.launcher.nodes=2 hydra.launcher.tasks_per_node=1", {}, "per_node=8"),
        ("-m +experiment=optuna hydra.sweeper.max_failure_rate=0.5", {}, "never ends the study"),
    ],
)
def test_refused(command, arguments, env, message):
    status, output = command(*arguments.split(), **env)
    assert status == 1 and message in output, output


@pytest.mark.parametrize(
    ("choice", "extra"), [("hydra/launcher=slurm", "slurm"), ("+experiment=optuna", "optuna")]
)
def test_a_missing_extra_is_named(command, tmp_path, choice, extra):
    (tmp_path / "hydra_plugins").mkdir()
    (tmp_path / "hydra_plugins" / "__init__.py").touch()  # hides the installed plugins
    status, output = command("-m", choice)
    assert status == 1 and f"'.[{extra}]'" in output, output


def test_the_config_can_be_shown(command):
    status, output = command("--cfg", "job", "+experiment=optuna")
    assert status == 0 and "steps: 100" in output, output


def test_a_run_is_no_sweep(command, tmp_path):
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    status, output = command("-m", "run_dir=run", "seed=1,2")
    assert status == 1 and "holds a single run" in output, output
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["checkpoints"]


def test_each_mistake_fails_its_own_job_and_no_credential_is_shown(command, tmp_path):
    urls = ",".join(f"'http://me:hunter2@127.0.0.1/{name}?key=hunter2'" for name in "ab")
    status, output = command("-m", "run_dir=sweep", "data=text", f"data.path={urls}", "optim.lr=-1")
    assert status == 1 and "2 of 2 jobs failed" in output, output
    assert [row["status"] for row in table(output)] == ["failed"] * 2
    files = support.snapshot(tmp_path / "sweep")
    assert b"127.0.0.1/b" in files[tmp_path / "sweep" / "multirun.yaml"]
    assert "hunter2" not in output + repr(files)
    assert job_folders(tmp_path / "sweep") == []

    status, output = command("run_dir=sweep")
    assert status == 1 and "holds a sweep" in output, output
