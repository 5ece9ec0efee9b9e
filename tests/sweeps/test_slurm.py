"""Against a real Slurm: `scripts/local_slurm.sh start DIR`, then `export SLURM_CONF=DIR/slurm.conf`."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests import support
from tests.plugins.oracle import IDEAS
from tests.sweeps.sweeping import job_folder, job_folders, logged_steps, quiet, table

pytestmark = pytest.mark.slow

LONG = ["trainer.steps=600", "checkpoint.every=null"]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture(autouse=True)
def private_cluster():
    """Never a real one: these tests preempt and cancel jobs."""
    conf = Path(os.environ.get("SLURM_CONF", ""))
    private = conf.is_file() and "ClusterName=hydratron-test" in conf.read_text()
    if not private or subprocess.run(["scontrol", "ping"], capture_output=True).returncode:
        pytest.skip("no cluster from scripts/local_slurm.sh is up")


@pytest.fixture
def submit(small, tmp_path):
    """Starts a sweep whose jobs fill the node, under a name that only this test uses."""
    processes = []

    def start(tasks, *overrides):
        resources = (
            f"gpus_per_node=null tasks_per_node={tasks} cpus_per_task={4 // tasks} name={tmp_path.name}"
        )
        launcher = ["hydra/launcher=slurm", *(f"hydra.launcher.{part}" for part in resources.split())]
        arguments = ["-m", *launcher, *quiet(small), *overrides, f"run_dir={tmp_path / 'sweep'}"]
        # As if typed in the shell of an `srun --pty`.
        inherited = {"SLURM_PTY_PORT": "1", "MASTER_PORT": "not this job's", "SLURM_STEP_NUM_TASKS": "1"}
        processes.append(support.start(*arguments, env=inherited))
        return processes[-1]

    yield start
    slurm("scancel", f"--name={tmp_path.name}")
    for process in processes:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def train_log(sweep):
    return "".join(path.read_text() for path in sweep.glob("*/train.log"))


def job_id(tmp_path):
    return slurm("squeue", "--noheader", "--format=%i", f"--name={tmp_path.name}")


def test_a_job_that_is_warned_and_preempted_ends_as_if_undisturbed(submit, small, tmp_path):
    sweep, process = tmp_path / "sweep", submit(2, *LONG)
    support.wait_for(lambda: logged_steps(sweep) > 3, process)
    job = job_id(tmp_path)
    slurm("scancel", "--signal=USR2", job)  # the warning that comes before the time is up
    support.wait_for(lambda: "and stopped" in train_log(sweep), process)
    reached = logged_steps(sweep)
    support.wait_for(lambda: logged_steps(sweep) > reached + 3, process)
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")

    status, output = support.finish(process)
    assert status == 0 and [row["status"] for row in table(output)] == ["finished"], output
    (folder,) = job_folders(sweep)
    log = train_log(sweep)
    assert "dp 2" in log and "SIGUSR2: saved" in log and "SIGTERM: saved" in log
    assert "Restarts=2" in slurm("scontrol", "show", "job", job)
    alone = support.train(tmp_path / "alone", *small, *LONG, "distributed.nproc=2")
    support.assert_same_numbers(support.read_metrics(folder), alone)


def test_a_timeout_requeues_and_scancel_does_not(submit, tmp_path):
    sweep, process = tmp_path / "sweep", submit(1, "trainer.steps=100000", "distributed.nproc=2")
    support.wait_for(lambda: logged_steps(sweep) > 3, process)
    job = job_id(tmp_path)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # minutes, so Slurm's warning is due
    support.wait_for(lambda: "and stopped" in train_log(sweep), process)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=240")
    reached = logged_steps(sweep)
    support.wait_for(lambda: logged_steps(sweep) > reached + 3, process)
    assert f"continuing from step_{reached:08d}" in train_log(sweep)
    slurm("scontrol", "requeue", job)  # as a preemption without a grace time does
    support.wait_for(lambda: train_log(sweep).count("continuing from") == 2, process)
    slurm("scancel", job)
    _, output = support.finish(process, 60)
    (row,) = table(output)
    assert row["status"] == "stopped" and int(row["step"]) == logged_steps(sweep)
    assert (sweep / row["folder"] / "checkpoints" / f"step_{int(row['step']):08d}").is_dir()
    assert "Restarts=2" in slurm("scontrol", "show", "job", job)


def test_a_failed_job_of_an_array_leaves_the_other(submit, tmp_path):
    status, output = support.finish(submit(2, "seed=-1,1", IDEAS, "callbacks.a._target_=ideas.Average"))
    assert status == 1 and [row["status"] for row in table(output)] == ["finished", "failed"], output
    assert output.index("error in seed=-1") < output.index("rank  val/loss")
    assert len(support.read_metrics(job_folder(tmp_path / "sweep", "seed-1"))) == 6
    assert len(list(tmp_path.glob("sweep/*/ended-*"))) == 2  # the user's code ran in both tasks


def test_the_tasks_of_a_plain_srun_are_one_run(small, tmp_path):
    command = [sys.executable, str(support.ROOT / "train.py"), *quiet(small), f"run_dir={tmp_path / 'srun'}"]
    assert "dp 2" in slurm("srun", "--ntasks=2", *command)
    alone = support.train(tmp_path / "alone", *small)
    support.assert_same_numbers(support.read_metrics(tmp_path / "srun"), alone)
