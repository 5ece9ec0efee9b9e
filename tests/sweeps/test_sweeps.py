"""Real sweeps, against the same jobs run alone and without interruption."""

import os
import signal

import pytest
from omegaconf import OmegaConf

from tests import support
from tests.sweeps.sweeping import job_folder, job_folders, logged_steps, quiet, table, wandb_records

LONG = ["trainer.steps=150", "checkpoint.every=10", "checkpoint.background=false"]


@pytest.fixture(scope="module")
def sweep(small, tmp_path_factory):
    """Three jobs on two ranks. The second diverges in the middle of training."""
    folder = tmp_path_factory.mktemp("sweeps") / "rates"
    settings = ["wandb.mode=offline", "distributed.nproc=2", "trainer.max_nonfinite=2"]
    arguments = ["-m", *quiet(small), *settings, f"run_dir={folder}"]
    return folder, arguments, *support.command(*arguments, "optim.lr=0.001,1e30,0.01")


def test_a_failed_job_is_shown_at_once_and_the_others_are_ranked(sweep):
    folder, _, status, output = sweep
    assert status == 1 and "1 of 3 jobs failed" in output, output
    assert output.index("was not finite") < output.index("#2 :")
    losses = {
        f"optim.lr={rate}": support.read_metrics(job_folder(folder, f"lr-{rate}"))[-1]["val/loss"]
        for rate in (0.001, 0.01)
    }
    ranked = [(job, f"{losses[job]:.4f}", "finished") for job in sorted(losses, key=losses.get)]
    rows = [(row["job"], row["val/loss"], row["status"]) for row in table(output)]
    assert rows == [*ranked, ("optim.lr=1e+30", "-", "failed")]


def test_a_job_after_a_failure_gives_the_numbers_it_gives_alone(sweep, small, tmp_path):
    alone = support.train(tmp_path, *small, "optim.lr=0.01")
    support.assert_same_numbers(support.read_metrics(job_folder(sweep[0], "lr-0.01")), alone)


def test_each_job_has_one_wandb_run(sweep):
    ids = set()
    for rate in "0.001", "0.01":
        (file,) = job_folder(sweep[0], f"lr-{rate}").glob("wandb/offline-run-*/*.wandb")
        records = wandb_records(file)
        (run,) = (record["run"] for record in records if "run" in record)
        assert (run["display_name"], run["run_group"]) == (f"optim.lr={rate}", "rates")
        assert sum("history" in record for record in records) == 6
        ids.add(run["run_id"])
    assert len(ids) == 2


def test_a_longer_grid_trains_only_the_new_job(sweep):
    folder, arguments, *_ = sweep
    before = [support.snapshot(job) for job in job_folders(folder)]
    old = job_folders(folder)
    changed = ["distributed.nproc=1", "wandb.mode=disabled"]
    status, output = support.command(arguments[0], "optim.lr=2e-2,1e-2,1e-3", *arguments[1:], *changed)
    assert status == 0, output
    assert [support.snapshot(job) for job in old] == before
    assert set(job_folders(folder)) - set(old) == {job_folder(folder, "lr-0.02")}
    assert [row["rank"] for row in table(output)] == ["1", "2", "3"]


@pytest.mark.slow
def test_jobs_from_before_an_edit_of_the_experiment_are_not_ranked_with_new_ones(small, tmp_path):
    (tmp_path / "experiment").mkdir()
    sweep = ["-m", "--config-dir", tmp_path, "+experiment=mine", *quiet(small), f"run_dir={tmp_path}/sweep"]

    def run(decay, *overrides):
        (tmp_path / "experiment/mine.yaml").write_text(
            f"# @package _global_\noptim: {{weight_decay: {decay}}}"
        )
        status, output = support.command(*sweep, *overrides)
        return status, {row["job"]: (row["status"], row["rank"]) for row in table(output)}, output

    run(0.1, "seed=choice(1)")
    run(0.1, "seed=choice(2)", "trainer.stop_at=3")
    status, jobs, output = run(0.2, "seed=1,2,3")
    assert status == 1 and "optim.weight_decay: 0.1 -> 0.2 after step 3" in output, output
    assert jobs == {"seed=1": ("failed", "-"), "seed=2": ("finished", "-"), "seed=3": ("finished", "1")}
    assert run(0.1, "seed=choice(1)")[:2] == (0, {"seed=1": ("finished", "1")})


@pytest.mark.slow
def test_a_sweep_killed_half_way_is_continued(small, tmp_path):
    folder = tmp_path / "sweep"
    arguments = ["-m", *quiet(small), *LONG, "distributed.nproc=2", "seed=1,-1,2", f"run_dir={folder}"]
    process = support.start(*arguments)
    support.wait_for(lambda: logged_steps(folder, "seed-2") > 25, process)
    os.killpg(process.pid, signal.SIGKILL)
    support.finish(process)
    assert logged_steps(folder, "seed-2") < 150
    finished = support.snapshot(job_folder(folder, "seed-1"))

    status, output = support.command(*arguments)
    assert status == 1 and "continuing from step_" in output, output
    assert support.snapshot(job_folder(folder, "seed-1")) == finished
    alone = support.train(tmp_path / "alone", *small, *LONG, "distributed.nproc=2", "seed=2")
    support.assert_same_numbers(support.read_metrics(job_folder(folder, "seed-2")), alone, tolerance=0)


@pytest.mark.slow
def test_a_signal_ends_a_study_without_a_result_for_the_trial(small, tmp_path):
    import optuna

    folder, storage = tmp_path / "sweep", f"sqlite:///{tmp_path}/study.db"
    study = [f"hydra.sweeper.storage={storage}", "hydra.sweeper.study_name=study", "+experiment=optuna"]
    endless = ["trainer.steps=100000", "trainer.eval_every=1"]
    process = support.start("-m", *study, *quiet(small), *endless, f"run_dir={folder}")
    support.wait_for(lambda: logged_steps(folder) > 2, process)
    process.send_signal(signal.SIGTERM)
    status, output = support.finish(process)
    assert status == 0 and "To continue the sweep" in output, output
    assert len(job_folders(folder)) == 1 and [row["status"] for row in table(output)] == ["stopped"]
    assert [trial.value for trial in optuna.load_study("study", storage).trials] == [None]


@pytest.mark.slow
def test_the_time_limit_ends_the_sweep(small, tmp_path):
    status, output = support.command(
        "-m", *quiet(small), "seed=1,2", "trainer.time_limit=0.001", f"run_dir={tmp_path}"
    )
    assert status == 0 and "To continue the sweep" in output, output
    assert job_folders(tmp_path) == [job_folder(tmp_path, "seed-1")] and logged_steps(tmp_path) == 1


@pytest.mark.slow
def test_optuna_gets_each_loss_and_outlives_failed_trials(small, tmp_path):
    search = ["+experiment=optuna", "hydra.sweeper.n_trials=5", "seed=choice(-1,0)"]
    status, output = support.command("-m", *search, *quiet(small), f"run_dir={tmp_path}")
    statuses = [row["status"] for row in table(output)]
    assert status == 1 and len(statuses) == 5 and set(statuses) == {"finished", "failed"}, output
    losses = [support.read_metrics(job)[-1]["val/loss"] for job in job_folders(tmp_path)]
    assert OmegaConf.load(tmp_path / "optimization_results.yaml").best_value == min(losses)

    before = {job: support.snapshot(job) for job in job_folders(tmp_path)}
    _, output = support.command("-m", *search, *quiet(small), f"run_dir={tmp_path}")
    assert {job: support.snapshot(job) for job in job_folders(tmp_path)} == before, output
